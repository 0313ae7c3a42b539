"""The base of our meta-architectures, their inputs and results, and building and loading them."""
