"""SAM and SAM 2, which segment what a box points at, around the models of transformers."""
