"""The version of Outgate."""

__version__ = "0.1.0"
