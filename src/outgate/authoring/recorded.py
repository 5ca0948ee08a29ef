"""Reads the journal events that a policy tool is asked about."""

from collections.abc import Callable, Iterator
from pathlib import Path

from outgate.audit.events import Event
from outgate.audit.filters import Filter
from outgate.audit.journal.reader import Reader, has_journal
from outgate.base.errors import OutgateError

NO_TRAFFIC = (
    "The journal holds no traffic of that session or period; see `outgate audit tail`, "
    "or record some with `outgate serve --dry-run` or `outgate run --dry-run`."
)


def recorded(directory: Path, wanted: Filter, warn: Callable[[str], None]) -> Iterator[Event]:
    if not has_journal(directory):
        raise OutgateError(
            f"There is no journal in {directory}; record some traffic with `outgate serve --dry-run` or "
            "`outgate run --dry-run`, or name its state directory with --state-dir."
        )
    reader = Reader(directory, lambda damage: warn(f"The journal is damaged: {damage}"), since=wanted.since)
    return filter(wanted, reader.read())
