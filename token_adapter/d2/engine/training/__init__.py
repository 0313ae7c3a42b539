"""Training on Detectron2's trainer."""
