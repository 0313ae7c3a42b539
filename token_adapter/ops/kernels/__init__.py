"""Triton kernels. They are imported only when one is about to run."""
