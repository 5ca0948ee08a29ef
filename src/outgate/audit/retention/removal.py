"""Removing segments so that a crash at any point leaves no gap without its account.

The order is: write the `pruned` events, sync them, then remove each stream's files from its first on.
Gateways take turns, by an flock on the folder.
"""

import fcntl
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from outgate.audit.events import Action, Kind
from outgate.audit.journal.checkpoints import Checkpoint
from outgate.audit.journal.encoding import decode, line_hash
from outgate.audit.journal.files import Account, account_in, accounts_in, read_lines
from outgate.audit.journal.writer import Journal
from outgate.audit.retention.plan import Inventory, Positions, Stored, unreceived
from outgate.base.errors import OutgateError

_TURN_SECONDS = 3
_TURN_POLL_SECONDS = 0.01


@contextmanager
def turn(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        deadline = time.monotonic() + _TURN_SECONDS
        while not _locks(descriptor):
            if time.monotonic() > deadline:
                raise OutgateError("Another process holds the lock on the journal's folder.")
            time.sleep(_TURN_POLL_SECONDS)
        yield
    finally:
        os.close(descriptor)


def remove(journal: Journal, inventory: Inventory, segments: list[Stored], positions: Positions) -> None:
    """Call it in a `turn`, with the stock taken in it. Raises OSError or AuditUnavailable."""
    going: Inventory = {}
    for segment in segments:
        going.setdefault(segment.stream, []).append(segment)
    for stream, account in _still_needed(inventory, going, journal.public_key).items():
        _write(journal, stream, account, {"restated": True})
    dropped = Counter[str]()
    for stream, gone in going.items():
        fields: dict[str, object] = {"segments": len(gone), "bytes": sum(segment.size for segment in gone)}
        if lost := unreceived(gone, positions):
            fields["dropped"] = dict(lost)
            dropped += lost
        _write(journal, stream, gone[-1].end, fields)
    journal.sync()
    for segment in segments:
        segment.path.unlink(missing_ok=True)
        journal.space.pruned += 1
    for sink, count in dropped.items():
        journal.space.dropped[sink] += count


def _still_needed(inventory: Inventory, going: Inventory, key: Ed25519PublicKey | None) -> dict[str, Account]:
    """The accounts in these segments that say where a stream starts, and that no new one replaces."""
    needed: dict[str, Account] = {}
    for segments in going.values():
        for segment in segments:
            for stream, account in (
                accounts_in(segment.path) if key is None else _signed_accounts(segment.path, key)
            ):
                replaced = stream in going and going[stream][-1].end.through >= account.through
                if (
                    stream in inventory
                    and account.through >= inventory[stream][0].first_seq - 1
                    and not replaced
                ):
                    needed[stream] = max(account, needed.get(stream, account))
    return needed


def _signed_accounts(segment: Path, key: Ed25519PublicKey) -> Iterator[tuple[str, Account]]:
    """Else an account planted in an old segment, to cover a deletion, would be restated and signed."""
    for line, following in pairwise(read_lines(segment)):
        if (found := account_in(line)) and (event := decode(following)):
            checkpoint = Checkpoint.signed_in(event, key)
            if checkpoint and checkpoint.hash == line_hash(line):
                yield found


def _write(journal: Journal, stream: str, account: Account, fields: dict[str, object]) -> None:
    head = {"action": Action.PRUNED, "pruned_stream": stream, **account._asdict()}
    journal.append(Kind.JOURNAL, None, head | fields)


def _locks(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
