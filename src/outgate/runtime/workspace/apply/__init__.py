"""Writes a cell's changes to a host directory, with conflicts and undo."""
