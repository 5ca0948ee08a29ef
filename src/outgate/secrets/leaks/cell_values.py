"""Guards the real values of one cell's masked files, in memory and for as long as the cell runs."""

from collections.abc import Mapping

from outgate.base.cell_protocol import MOST_GUARDED
from outgate.base.errors import OutgateError
from outgate.secrets.leaks.guard import KnownValue, LeakGuard

MOST_VALUES = 8192  # of a gateway, since each change compiles them all again


class CellValues:
    def __init__(self, guard: LeakGuard, session: str) -> None:
        self._guard = guard
        self._session = session
        self._known: dict[str, KnownValue] = {}  # by text, the oldest first

    def add(self, names: Mapping[str, str]) -> None:
        """Guard these values, given with their names. Beyond the cell's limit, they replace its oldest."""
        if not self._known and names and self._guard.count + len(names) > MOST_VALUES:
            raise OutgateError(
                f"The gateway would guard more than {MOST_VALUES} values; "
                "wait for other runs to end, or leave out --gateway."
            )
        for text, name in names.items():
            if text not in self._known:
                self._known[text] = self._guard.add(name, text, session=self._session)
        while len(self._known) > MOST_GUARDED:
            self._guard.remove(self._known.pop(next(iter(self._known))))

    def close(self) -> None:
        while self._known:
            self._guard.remove(self._known.popitem()[1])
