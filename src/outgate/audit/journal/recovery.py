"""Closes the streams of processes that died.

Recovery continues the dead stream's chain in a new segment: a `recovered` event, an interrupted `end` for
each decision without one, then `closed`. A torn last line is removed only after the event that quotes it is
synced. A recovery that is itself killed is finished by the next one.

Anyone who can write to the directory may have changed the lines after the dead writer's last checkpoint. So
the signed `recovered` event says how many they are, and a verifier counts them separately.
"""

import logging
import os
import socket
from bisect import bisect_right
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from outgate.audit.events import Action, reports
from outgate.audit.journal import files
from outgate.audit.journal.chain import Chain, Stream
from outgate.audit.journal.checkpoints import Checkpoint
from outgate.audit.journal.encoding import decode, line_hash
from outgate.audit.journal.files import adopt
from outgate.base.errors import OutgateError

log = logging.getLogger(__name__)


class _TornLine(NamedTuple):
    path: Path
    offset: int
    content: bytes


@dataclass
class _DeadStream:
    chain: Chain = field(default_factory=Chain)
    machine: str = field(default_factory=socket.gethostname)
    last_time: str | None = None
    closed: bool = False
    torn: _TornLine | None = None


def recover_dead_streams(directory: Path, now: str, key: Ed25519PrivateKey | None = None) -> None:
    for name in files.unclosed_streams(directory):
        try:
            with adopt(directory, name) as adopted:
                if adopted:
                    _recover(directory, name, now, key)
        except (OSError, OutgateError) as error:
            log.warning("Journal stream %s could not be recovered, and stays as it is: %s", name, error)


def _recover(directory: Path, name: str, now: str, key: Ed25519PrivateKey | None) -> None:
    files.scratch_path(directory, name).unlink(missing_ok=True)
    first_seqs = files.list_segments(directory).segments.get(name)
    if not first_seqs:
        return
    needed = first_needed_seq(files.segment_path(directory, name, first_seqs[-1]))
    dead = _DeadStream()
    for first_seq in first_seqs[max(bisect_right(first_seqs, needed) - 1, 0) :]:
        dead.chain.seq = max(dead.chain.seq, first_seq - 1)
        _scan(files.segment_path(directory, name, first_seq), dead)
    if dead.closed:
        return

    torn, unended = dead.torn, len(dead.chain.unended)
    fields: dict[str, object] = {
        "detail": "The writer stopped without closing this stream"
        + (", and tore its last line." if torn else "."),
        "unended": unended,
    }
    if dead.last_time:
        fields["since"] = dead.last_time
    if torn:
        fields |= {"torn_bytes": len(torn.content), "torn_line": torn.content.decode("latin-1")}
    if key:
        fields["unsigned"] = max(dead.chain.seq - _last_signed_seq(directory, name, first_seqs, key), 0)
    stream = Stream(directory, name, dead.machine, dead.chain, key=key)
    try:
        segment = stream.begin_segment(now, Action.RECOVERED, fields)
        segment.sync()
        if torn and torn.path != segment.path:  # a segment without one whole line has just been replaced
            os.truncate(torn.path, torn.offset)
        stream.finish(now)
    finally:
        stream.close()
    log.warning("Recovered journal stream %s, whose gateway died; interrupted traffic: %d.", name, unended)


def _last_signed_seq(directory: Path, name: str, first_seqs: list[int], key: Ed25519PrivateKey) -> int:
    for first_seq in reversed(first_seqs):
        lines = files.read_lines(files.segment_path(directory, name, first_seq))
        for line in reversed([line for line in lines if b'"checkpoint"' in line and line.endswith(b"\n")]):
            event = decode(line)
            checkpoint = Checkpoint.signed_in(event, key.public_key()) if event else None
            if checkpoint and checkpoint.stream == name:
                return checkpoint.covers + 1
    return 0


def first_needed_seq(last_segment: Path) -> int:
    header = decode(next(files.read_lines(last_segment), b""))
    if header is None or reports(header, Action.RECOVERED) or header["kind"] != "journal":
        return 0
    seq = header.get("unended_from", header["seq"])
    return seq if isinstance(seq, int) else 0


def _scan(path: Path, dead: _DeadStream) -> None:
    chain, offset = dead.chain, 0
    for line in files.read_lines(path):
        if files.is_partial(line):
            dead.torn = _TornLine(path, offset, line)
            return
        offset += len(line)
        chain.seq += 1
        chain.prev = line_hash(line)
        torn, dead.torn = dead.torn, None
        if event := decode(line):
            chain.seq = max(chain.seq, event["seq"])
            chain.track(event)
            dead.machine = event.get("machine", dead.machine)
            dead.last_time = event["time"]
            dead.closed = reports(event, Action.CLOSED)
            if torn and reports(event, Action.RECOVERED):  # an earlier recovery quoted it and then died
                os.truncate(torn.path, torn.offset)
