"""Keeps the journal within its maximum age and size."""
