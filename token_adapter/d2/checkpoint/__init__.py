"""Finding, reading and loading weights."""
