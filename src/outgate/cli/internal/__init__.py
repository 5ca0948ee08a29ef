"""Entry points of child processes that Outgate starts itself."""
