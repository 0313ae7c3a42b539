"""A synthetic dataset with exact labels, for a first run without COCO."""
