"""The scope of a report: a period and, optionally, one session with its descendants."""

from outgate.audit.events import Event, Kind
from outgate.audit.filters import Filter
from outgate.audit.report.tables import Data, text
from outgate.base.errors import OutgateError

MAX_FAMILY = 100_000


class Scope:
    """A scope built from command-line values.

    Pass it every event, oldest first, so that it finds descendants.
    """

    def __init__(
        self, session: str | None = None, since: str | None = None, until: str | None = None
    ) -> None:
        if session is not None and not session.strip():
            raise OutgateError("--session is empty; give a session's id, or leave the option out.")
        period = Filter(since=since, until=until)
        self.session, self.since, self.until = session, period.since, period.until
        self._family = {session}
        self._left_out = 0

    def admits(self, event: Event) -> bool:
        """Return whether the event belongs to the session or a descendant, whatever its time."""
        if self.session is None:
            return True
        session = text(event, "session")
        is_creation = event["kind"] == Kind.SESSION and event.get("action") == "created"
        if is_creation and session and text(event, "parent") in self._family:
            if len(self._family) <= MAX_FAMILY:
                self._family.add(session)
            else:
                self._left_out += 1
        return session in self._family

    def is_early(self, time: str) -> bool:
        return self.since is not None and time < self.since

    def is_late(self, time: str) -> bool:
        return self.until is not None and time >= self.until

    def data(self) -> Data:
        return {
            "session": self.session,
            "descendants": len(self._family) - 1,
            "descendants_left_out": self._left_out,
            "since": self.since,
            "until": self.until,
        }
