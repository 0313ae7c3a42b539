"""Shrinking and restoring a set of tokens, as pure tensor functions."""
