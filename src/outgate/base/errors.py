"""The error whose text is meant for the user."""


class OutgateError(Exception):
    """Bad usage, a bad file, or a host that lacks something.

    Its text is one plain sentence with the cause and the fix. The command line prints it without a traceback.
    """

    exit_status = 2
