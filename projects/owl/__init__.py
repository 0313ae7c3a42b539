"""OWL-ViT, an open-vocabulary detector, around the model of transformers."""
