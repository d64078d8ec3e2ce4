"""One file for each operation: all that the front end knows of it."""
