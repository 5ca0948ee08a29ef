"""The runtimes that can hold a cell."""
