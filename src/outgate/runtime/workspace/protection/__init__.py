"""Finds what the host would later run or trust, and keeps a cell's changes away from it."""
