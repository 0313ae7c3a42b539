"""MaskDINO's training objective."""
