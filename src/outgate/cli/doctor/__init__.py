"""The `outgate doctor` command."""
