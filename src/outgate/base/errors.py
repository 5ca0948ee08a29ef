"""The one error that a user is meant to read."""


class OutgateError(Exception):
    """Bad usage, a bad file or an unfit host.

    Its text is one plain sentence with the cause and the fix. The command line prints it without a traceback.
    """

    exit_status = 2
