"""SAM, which segments what a box points at, around the model of transformers."""
