"""The `outgate audit` commands."""
