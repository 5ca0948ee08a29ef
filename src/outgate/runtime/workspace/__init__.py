"""The directory that a cell shares with the host, and what protects the host from it."""
