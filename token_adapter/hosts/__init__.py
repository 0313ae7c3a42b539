"""One host per kind of block in a library. None imports the library that it serves."""
