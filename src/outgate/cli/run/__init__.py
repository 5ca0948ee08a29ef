"""The `outgate run` command."""
