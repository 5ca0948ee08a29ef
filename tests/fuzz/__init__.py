"""Fuzz targets for Outgate's own parsers. See docs/contributing/testing.md."""
