"""Events to send, and transports made from a config as a user writes it."""

import contextlib
import json

from outgate.audit.sinks.transport import open_transport
from outgate.base.yaml_parser import parse_yaml
from outgate.config.sinks import read_sinks

HOSTILE = '/a\r\n99 <0>1 - forged - - - - x\x1b[2J|b=c\\"\u202e\u00e9'


def event(seq, **fields):
    return {
        "v": 1,
        "stream": "20260131T090000Z-3597c13a",
        "seq": seq,
        "prev": "0" * 64,
        "time": "2026-01-31T09:00:00.123Z",
        "kind": "request",
        "id": f"{seq:016x}",
        "session": "s1",
        "verdict": "deny",
        "reason": "host_not_allowed",
        "host": "example.com",
        "port": 443,
        "method": "GET",
        "path": HOSTILE,
        "machine": "gate-1",
    } | fields


def events(count, first=1):
    return [event(seq) for seq in range(first, first + count)]


def transport(**sink):
    [settings] = read_sinks(parse_yaml(json.dumps(sink, default=str), "outgate.yaml"))
    return contextlib.closing(open_transport(settings))


def seqs(rejected):
    return [one.event["seq"] for one in rejected]
