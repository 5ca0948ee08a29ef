"""Which segments should go: the oldest first, and of each stream only its first ones. No I/O.

What is in the journal's folder. A segment that can no longer grow is looked at only once.
"""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from outgate.audit.events import time_text
from outgate.audit.journal import files
from outgate.audit.journal.encoding import decode, line_hash
from outgate.audit.journal.files import Account
from outgate.audit.journal.reader import Position
from outgate.audit.journal.recovery import first_needed_seq


@dataclass(frozen=True)
class Stored:
    """A segment."""

    stream: str
    first_seq: int
    path: Path
    size: int
    time: str  # of its last event
    end: Account
    held: bool = False  # it is open, or recovery would read it

    def events_after(self, seq: int) -> int:
        return max(self.end.through - max(seq, self.first_seq - 1), 0)


type Inventory = dict[str, list[Stored]]  # each stream's segments, in order


class InventoryTaker:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._settled: dict[tuple[str, int], Stored] = {}

    def take(self) -> Inventory:
        """Raises OSError."""
        listing = files.list_segments(self._directory).segments
        # Asked second: a lock file is there before a stream's first segment, and until after its last line.
        unclosed = set(files.unclosed_streams(self._directory))
        inventory: Inventory = {}
        known, self._settled = self._settled, {}
        for stream, first_seqs in listing.items():
            free = self._count_free(stream, first_seqs) if stream in unclosed else len(first_seqs)
            for index, first_seq in enumerate(first_seqs):
                with suppress(FileNotFoundError):  # another gateway has just removed it
                    segment = known.get((stream, first_seq)) or look_at(self._directory, stream, first_seq)
                    if index + 1 < len(first_seqs) and segment.end.through >= first_seqs[index + 1]:
                        # A forged seq must not win an account that covers later segments.
                        segment = replace(segment, end=Account(first_seq - 1, ""))
                    if index < free:
                        self._settled[stream, first_seq] = segment
                    else:
                        segment = replace(segment, held=True)
                    inventory.setdefault(stream, []).append(segment)
        return inventory

    def _count_free(self, stream: str, first_seqs: list[int]) -> int:
        try:
            needed = first_needed_seq(files.segment_path(self._directory, stream, first_seqs[-1]))
        except FileNotFoundError:
            return 0
        return max(bisect_right(first_seqs, needed) - 1, 0)


def look_at(directory: Path, stream: str, first_seq: int) -> Stored:
    path = files.segment_path(directory, stream, first_seq)
    status, line = path.stat(), files.last_line(path)
    if line and (event := decode(line)):
        time, end = event["time"], Account(event["seq"], line_hash(line))
    else:  # none of its events is accounted for, so readers go on missing them
        time, end = time_text(status.st_mtime_ns // 1_000_000), Account(first_seq - 1, "")
    return Stored(stream, first_seq, path, status.st_size, time, end)


def size_of(inventory: Inventory) -> int:
    return sum(segment.size for segments in inventory.values() for segment in segments)


type Positions = Mapping[str, Position]  # by sink


@dataclass
class Plan:
    size: int  # of what stays
    removals: list[Stored] = field(default_factory=list)
    held: list[Stored] = field(default_factory=list)  # would go too, once their writers let go of them


def choose(inventory: Inventory, expiry: str, most: float, may_go: Callable[[Stored], bool]) -> Plan:
    """Picks what ended before the time `expiry`, and more while over `most` bytes would stay."""
    plan = Plan(size_of(inventory))
    heap = [(segments[0].time, stream, 0) for stream, segments in inventory.items()]
    heapq.heapify(heap)
    while heap and (heap[0][0] < expiry or plan.size > most):
        _, stream, index = heapq.heappop(heap)
        segments = inventory[stream]
        if not may_go(segment := segments[index]):
            continue
        if segment.held:
            plan.held.append(segment)
        else:
            plan.removals.append(segment)
            plan.size -= segment.size
        if index + 1 < len(segments):
            heapq.heappush(heap, (segments[index + 1].time, stream, index + 1))
    return plan


def unreceived(segments: list[Stored], positions: Positions) -> Counter[str]:
    """For each sink that lacks some of their events, how many."""
    counts = Counter[str]()
    for sink, position in positions.items():
        if count := sum(segment.events_after(position.get(segment.stream, 0)) for segment in segments):
            counts[sink] = count
    return counts
