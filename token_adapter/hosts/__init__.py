"""Running transformer blocks, reduced or not, whichever library their weights belong to."""
