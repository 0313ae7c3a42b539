"""Scores that can be resampled: each image is matched once, and leaves a small tally."""
