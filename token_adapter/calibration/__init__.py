"""What `focus` learns of a model: collecting, fitting, the file, and folding."""
