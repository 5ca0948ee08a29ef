"""Keeps a cell's copy and the host's directory alike while the cell runs."""
