"""The `outgate policy` commands."""
