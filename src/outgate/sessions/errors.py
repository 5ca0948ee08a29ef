"""Errors from reading or changing sessions. Each message is a sentence that can be shown to the caller."""


class StoreUnavailable(Exception):
    """The store cannot be used now. Whatever depends on it is refused."""


class StaleCursor(StoreUnavailable):
    """A change cursor is no longer valid, so the reader must reload everything.

    `rewound` says that the store has lost writes that it had already reported, as after a restore.
    """

    def __init__(self, *, rewound: bool) -> None:
        super().__init__("The session store has changed under a read; try again.")
        self.rewound = rewound


class SessionError(Exception):
    """A request was refused. `field` names the part of it that is at fault, if there is one."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class NoSuchSession(SessionError):
    pass


class SourceTaken(SessionError):
    def __init__(self, source: object) -> None:
        super().__init__(f"The source {source} overlaps one that is in use; choose another.", "sources")


class StaleRevision(SessionError):
    """The session was changed since it was read."""


class TooMany(SessionError):
    pass
