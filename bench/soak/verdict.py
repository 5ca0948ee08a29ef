"""What a soak must show. Each check yields a sentence for each thing that is wrong."""

import collections
from statistics import median
from typing import NamedTuple

import orjson

from bench.soak.rig import FAULTY
from outgate.audit.verify import load_public_key, verify_journal
from outgate.base.state_dir import StateDir
from tests.faults.peers import MIB

_MOST_GROWTH = 4 * MIB


class Sample(NamedTuple):
    memory: int
    descriptors: int  # more than at the start


def growth(samples):
    """The first third fills caches and the allocator's pools, so memory is compared after it."""
    third = len(samples) // 3
    middle, last = (median(one.memory for one in part) for part in (samples[third:-third], samples[-third:]))
    print(f"Memory at rest: {middle / MIB:.1f} MiB in the middle third, {last / MIB:.1f} in the last.")
    if last - middle > _MOST_GROWTH:
        yield f"Memory grew by more than {_MOST_GROWTH // MIB} MiB."
    if (kept := max(one.descriptors for one in samples)) > 0:
        yield f"At rest the gateway held up to {kept} descriptors more than at the start."


def leaks(rig):
    for canary in (rig.lab.canary, rig.lab.private_canary):
        try:
            canary.assert_untouched()
        except AssertionError as error:
            yield str(error)
    if asked := [name for name in rig.lab.dns.names if name.endswith(("denied.test", "canary.test"))]:
        yield f"Denied names were looked up: {asked[:5]}."


def gaps(rig):
    state, found, unended = StateDir(rig.gate.state_dir), collections.Counter(), collections.Counter()
    for event in _events(state):
        kind = event["kind"]
        if kind == "end":
            unended[event["id"]] -= 1
        elif event.get("action") == "resumed":
            found["request", "audit_unavailable"] += event["refused"]
        elif kind in ("dns", "connect", "request") and "by" not in event:
            unended[event["id"]] += kind != "dns" and event["verdict"] == "allow"
            if event.get("host") != FAULTY:
                found[kind, event["reason"]] += event.get("count", 1)
    for key in sorted(found.keys() | rig.tally.keys()):
        if found[key] != rig.tally[key]:
            yield f"Clients were told {rig.tally[key]} decisions of {key}, and the journal has {found[key]}."
    if wrong := [id for id, count in unended.items() if count]:
        yield f"{len(wrong)} decisions do not have exactly one end, such as {wrong[0]}."
    verified = verify_journal(state.audit, load_public_key(state))
    print(f"Journal: {verified.events} events; {found.total()} decisions against {rig.tally.total()} told.")
    for fault in verified.faults:
        yield f"The journal is damaged: {fault.detail}"


def _events(state):
    for segment in state.audit.glob("*.jsonl"):
        with segment.open("rb") as lines:
            yield from map(orjson.loads, lines)
