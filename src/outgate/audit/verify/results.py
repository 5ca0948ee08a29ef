"""The results of verifying a journal."""

from dataclasses import dataclass
from enum import StrEnum


class FaultKind(StrEnum):
    EDITED = "edited"
    REMOVED = "removed"
    REORDERED = "reordered"
    INSERTED = "inserted"
    RECOMPUTED = "recomputed"
    STRIPPED = "stripped"
    SWAPPED_SEGMENT = "swapped_segment"
    REMOVED_START = "removed_start"
    FORGED_STREAM = "forged_stream"
    UNSIGNED_STREAM = "unsigned_stream"
    WRONG_KEY = "wrong_key"
    STRAY_FILE = "stray_file"
    CUT_TAIL = "cut_tail"
    DELETED_STREAM = "deleted_stream"
    REWRITTEN = "rewritten"


@dataclass(frozen=True)
class Fault:
    """The first place at which a stream differs from what was written."""

    kind: FaultKind
    stream: str | None
    seq: int | None  # the seq of the event that belongs there
    file: str | None
    line: int | None
    detail: str


@dataclass(frozen=True)
class Verification:
    events: int
    streams: int
    unsigned_tail: int  # events after the last checkpoint of each unclosed stream
    signed_by_recovery: int  # events that lay unsigned on disk between a crash and the next start
    endless: tuple[str, ...]  # streams with neither an end nor a lock file: copied while open, or truncated
    faults: tuple[Fault, ...]  # at most one per stream, oldest stream first

    @property
    def intact(self) -> bool:
        return not self.faults
