"""Measuring time, FLOPs and memory."""
