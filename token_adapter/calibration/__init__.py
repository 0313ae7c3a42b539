"""What `focus` and int8 learn of a model: collecting, fitting, the file, and folding."""
