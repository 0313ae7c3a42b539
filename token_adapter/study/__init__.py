"""Weighing settings against each other: speed beside damage."""
