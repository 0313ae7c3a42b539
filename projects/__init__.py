"""The models that the adapter is applied to."""
