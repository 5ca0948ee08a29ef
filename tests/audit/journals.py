"""Looking at a journal without the product's reader, as the documented format lets anyone do."""

import hashlib
import itertools
import json
import subprocess
import sys
import textwrap

ALLOW = {"host": "api.example.com", "port": 443, "verdict": "allow", "reason": "allowed"}
DENY = {"host": "bad.example.org", "port": 443, "verdict": "deny", "reason": "host_not_allowed"}
NOON = 1_767_268_800  # 2026-01-01T12:00:00Z

_PRELUDE = f"""
import os, sys
from pathlib import Path
from outgate.audit.events import Kind
from outgate.audit.journal.writer import AuditUnavailable, Journal
directory, ALLOW, DENY = Path(sys.argv[1]), {ALLOW}, {DENY}
"""


def segments(directory):
    return sorted(directory.glob("*.jsonl"))


def whole_events(directory):
    """Every event, stream by stream, having asserted that each stream's numbers and chain are whole."""
    events = []
    for stream, paths in itertools.groupby(segments(directory), lambda path: path.name.rpartition("-")[0]):
        seq, prev = 0, "0" * 64
        for path in paths:
            assert path.name == f"{stream}-{seq + 1:012}.jsonl"
            for line in path.read_bytes().splitlines(keepends=True):
                event, seq = json.loads(line), seq + 1
                assert line.endswith(b"\n")
                assert (event["v"], event["stream"], event["seq"], event["prev"]) == (1, stream, seq, prev)
                prev = hashlib.sha256(line).hexdigest()
                events.append(event)
    return events


def having(events, **fields):
    return [event for event in events if fields.items() <= event.items()]


def ticking(start=NOON, step=1):
    """A clock that moves on by `step` seconds at every look."""
    ticks = itertools.count(start * 10**9, int(step * 10**9))
    return lambda: next(ticks)


def writer(directory, code, *, wrapper=()):
    """Another process, running `code` with the journal's names and `directory` at hand."""
    command = [*wrapper, sys.executable, "-c", _PRELUDE + textwrap.dedent(code), str(directory)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run_writer(directory, code, *, wrapper=(), status=0):
    with writer(directory, code, wrapper=wrapper) as process:
        output, _ = process.communicate(timeout=60)
    assert process.returncode == status
    return output
