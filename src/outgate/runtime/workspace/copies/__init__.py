"""A cell's copy-on-write copy of a directory, and the changes that are kept after its run."""
