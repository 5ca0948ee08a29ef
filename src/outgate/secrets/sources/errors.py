"""The error that every source of secrets raises."""


class SourceFailed(Exception):
    """A fetch failed. The message gives the operator the cause and the fix."""
