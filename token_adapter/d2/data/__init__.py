"""Datasets and their labels."""
