"""Giving a model a setting, and taking it away."""
