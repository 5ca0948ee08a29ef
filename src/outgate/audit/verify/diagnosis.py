"""Diagnoses a break in a hash chain as an edit, a removal, a reordering or an insertion.

The evidence is the lines since the last checkpoint, the line that does not fit, and one pass over the rest of
the stream. This module only names and locates the damage; it never decides whether there is any.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from outgate.audit.events import FORMAT_VERSION, Kind
from outgate.audit.journal.encoding import dump, line_hash
from outgate.audit.verify.results import Fault, FaultKind
from outgate.audit.verify.stored_lines import Line


@dataclass(frozen=True)
class Break:
    """The first line that does not fit its stream, with what was expected there."""

    stream: str
    seq: int  # the seq that the line should have
    prev: str | None  # the `prev` that it should have; unknown at the start of a pruned stream
    line: Line
    unsigned: Sequence[Line]  # the valid lines since the last checkpoint
    violation: Fault | None  # set if the line fits the chain but breaks another rule

    def fault(self, kind: FaultKind, detail: str) -> Fault:
        return self.line.fault(kind, self.stream, self.seq, detail)


@dataclass
class _Ahead:
    following: Line | None = None
    displaced: Line | None = None  # the line that belongs in the broken line's place
    rival: int | None = None  # the index of an unsigned line whose place a later line claims
    duplicate: bool = False  # a later line has the broken line's seq
    parent: bool = False  # the broken line is chained to a later line


def diagnose(at: Break, rest: Iterable[Line]) -> Fault:
    line, ahead = at.line, _look_ahead(at, rest)
    following, displaced = ahead.following, ahead.displaced
    linked = following is not None and following.get("prev") == line.hash
    named = line.get("stream") == at.stream and line.get("seq") == line.named_seq
    if line.is_header and linked and not named and (displaced is None or displaced.file != line.file):
        return at.fault(
            FaultKind.SWAPPED_SEGMENT, "This file holds a segment that was written under another name."
        )
    if displaced:
        if ahead.parent and not ahead.duplicate:
            return at.fault(
                FaultKind.REORDERED,
                f"Event {line.get('seq')} stands here; "
                f"event {at.seq} is in {displaced.file}, line {displaced.number}.",
            )
        return at.fault(FaultKind.INSERTED, _INSERTED)
    if line.event is None:
        return at.fault(FaultKind.EDITED, f"This line is no event of format version {FORMAT_VERSION}.")
    repaired = line.event | {"stream": at.stream, "seq": at.seq, "prev": at.prev or line.get("prev")}
    if following and not linked and following.get("prev") == line_hash(dump(repaired)):
        return at.fault(FaultKind.EDITED, _EDITED)
    if ahead.rival is not None:
        seq = at.seq - len(at.unsigned) + ahead.rival
        return at.unsigned[ahead.rival].fault(FaultKind.INSERTED, at.stream, seq, _INSERTED)
    if at.violation:
        return at.fault(FaultKind.EDITED, _EDITED) if following and not linked else at.violation
    return _by_seq(at, line.event["seq"], following)


_INSERTED = "This line was added; the chain goes on without it."
_EDITED = "This line is not as it was written."


def _by_seq(at: Break, seq: int, following: Line | None) -> Fault:
    line = at.line
    in_place = following.get("seq") == at.seq + 1 if following else line.get("prev") == at.prev
    if line.get("stream") != at.stream or (seq != at.seq and in_place):
        return at.fault(FaultKind.EDITED, _EDITED)
    if seq > at.seq:
        gone = f"Event {at.seq} is" if seq == at.seq + 1 else f"Events {at.seq} to {seq - 1} are"
        where = "this segment: a segment was removed, or the end of one" if line.is_header else "this line"
        return at.fault(FaultKind.REMOVED, f"{gone} missing before {where}.")
    if seq < at.seq:
        return at.fault(FaultKind.INSERTED, _INSERTED)
    if not at.unsigned or (line.get("kind") == Kind.CHECKPOINT and line.get("hash") == at.prev):
        return at.fault(FaultKind.EDITED, _EDITED)
    # A forger who recomputes a few links moves the break past the first line that was changed.
    first = at.seq - len(at.unsigned)
    caveat = f" No signature holds for the events from {first} on." if len(at.unsigned) > 1 else ""
    return at.unsigned[-1].fault(FaultKind.EDITED, at.stream, at.seq - 1, _EDITED + caveat)


def _look_ahead(at: Break, rest: Iterable[Line]) -> _Ahead:
    ahead, seq, prev = _Ahead(), at.line.get("seq"), at.line.get("prev")
    places = {line.get("prev"): index for index, line in enumerate(at.unsigned)}

    def note_rival(line: Line) -> None:
        index = places.get(line.get("prev"))
        if ahead.rival is None and index is not None and at.unsigned[index].hash != line.hash:
            ahead.rival = index

    note_rival(at.line)
    for line in rest:
        ahead.following = ahead.following or line
        if ahead.displaced is None and line.get("seq") == at.seq and at.prev in (None, line.get("prev")):
            ahead.displaced = line
        ahead.duplicate |= line.get("seq") == seq
        ahead.parent |= line.hash == prev
        note_rival(line)
    return ahead
