"""The `outgate approvals` commands."""
