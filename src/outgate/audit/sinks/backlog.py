"""Measures how far a sink is behind the journal, without reading whole segments."""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from outgate.audit.events import Event
from outgate.audit.journal import files
from outgate.audit.journal.encoding import decode
from outgate.base.errors import OutgateError


def last_of_stream(directory: Path, stream: str, first_seqs: Sequence[int]) -> Event | None:
    """Return the stream's last readable event."""
    for first_seq in reversed(first_seqs):
        event = files.last_event(files.segment_path(directory, stream, first_seq))
        if event and event["stream"] == stream:
            return event
    return None


class Backlog:
    """A snapshot of the journal's segments, to measure positions against."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._segments = files.list_segments(directory).segments
        self._ends: dict[str, int] = {}

    def behind(self, position: Mapping[str, int], finished: Collection[str]) -> dict[str, int]:
        """Return how many events follow the position, for each stream that has any."""
        counts = {stream: self.after(stream, position) for stream in self._segments if stream not in finished}
        return {stream: count for stream, count in counts.items() if count}

    def after(self, stream: str, position: Mapping[str, int]) -> int:
        if not (first_seqs := self._segments.get(stream)):
            return 0
        return max(self._end(stream) - max(position.get(stream, 0), first_seqs[0] - 1), 0)

    def age(self, position: Mapping[str, int], streams: Collection[str]) -> float:
        """Return the age in seconds of the oldest event that follows the position in these streams."""
        now = oldest = time.time()
        for stream in sorted(streams):
            with suppress(OSError, ValueError, OverflowError, OutgateError):
                if datetime.fromisoformat(files.stream_start(stream) + "Z").timestamp() > oldest:
                    break
                if event := self._following(stream, position.get(stream, 0)):
                    oldest = min(oldest, datetime.fromisoformat(event["time"]).timestamp())
        return round(now - oldest, 3)

    def _end(self, stream: str) -> int:
        if stream not in self._ends:
            first_seqs, last = self._segments[stream], None
            with suppress(OSError, OutgateError):  # the exporter reports it
                last = last_of_stream(self._directory, stream, first_seqs)
            self._ends[stream] = last["seq"] if last else first_seqs[-1]
        return self._ends[stream]

    def _following(self, stream: str, seq: int) -> Event | None:
        first_seqs = self._segments[stream]
        first_seq = first_seqs[max(bisect_right(first_seqs, seq + 1) - 1, 0)]
        path = files.segment_path(self._directory, stream, first_seq)

        def at(offset: int) -> Event | None:
            return next(filter(None, map(decode, files.read_lines(path, offset))), None)

        def follows(offset: int) -> bool:
            return (event := at(offset)) is None or event["seq"] > seq

        return at(0 if first_seq > seq else bisect_left(range(path.stat().st_size), True, key=follows))
