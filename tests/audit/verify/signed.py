"""Real signed journals, and the means to change their files."""

import hashlib
import json
from dataclasses import dataclass

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from outgate.audit.events import Kind
from outgate.audit.journal.writer import Journal
from outgate.audit.verify import verify_journal
from tests.audit.journals import DENY, segments

KEY = Ed25519PrivateKey.from_private_bytes(bytes(32))
OTHER_KEY = Ed25519PrivateKey.from_private_bytes(bytes(31) + b"\1")


def write(directory, events=60, *, key=KEY, segment_bytes=6000, **options):
    journal = Journal(directory, key=key, segment_bytes=segment_bytes, **options)
    for number in range(events):
        journal.append(Kind.CONNECT, "s1", DENY | {"port": number})
    journal.close()
    return journal.stream


def verify(directory, checkpoints=()):
    return verify_journal(directory, KEY.public_key(), checkpoints)


def only_fault(directory, checkpoints=()):
    result = verify(directory, checkpoints)
    assert not result.intact
    (fault,) = result.faults
    return fault.kind, fault.seq, fault.file, fault.line


@dataclass
class Row:
    file: str
    number: int
    content: bytes

    @property
    def event(self):
        return json.loads(self.content)

    @property
    def place(self):
        return self.event["seq"], self.file, self.number

    def changed(self, **fields):
        line = json.dumps(self.event | fields, separators=(",", ":")).encode() + b"\n"
        return Row(self.file, self.number, line)

    def holding(self, content):
        return Row(self.file, self.number, content)


def rows(directory):
    return [
        Row(path.name, number, line)
        for path in segments(directory)
        for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1)
    ]


def store(directory, lines):
    for path in segments(directory):
        path.unlink()
    for name in {row.file for row in lines}:
        (directory / name).write_bytes(b"".join(row.content for row in lines if row.file == name))


def rechained(lines):
    """What anyone can do without the key: number and link the lines anew, and name the files to match."""
    result, names, prev = [], {}, "0" * 64
    for seq, row in enumerate(lines, 1):
        row = row.changed(seq=seq, prev=prev)
        row.file = names.setdefault(row.file, f"{row.event['stream']}-{seq:012}.jsonl")
        prev = hashlib.sha256(row.content).hexdigest()
        result.append(row)
    return result
