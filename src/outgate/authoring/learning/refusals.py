"""Adds deny entries for traffic that a deny rule or a person denied, but the learned rules would allow."""

from collections import Counter
from collections.abc import Iterable, Iterator

from outgate.audit.replay import Traffic, judge, recorded_guard
from outgate.authoring.learning.paths import plain
from outgate.authoring.learning.rules import METHODS, Keys
from outgate.authoring.writer import Draft, Entry, flow
from outgate.base.errors import OutgateError
from outgate.base.text import counted
from outgate.policy.address_guard import Guard
from outgate.policy.compiled import Policy
from outgate.policy.engine import decide
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection, Handling, Request

_MOST_NARROW = 16  # for one allow rule's host, which beyond that is denied whole


def denials(
    policy: Policy, forbidden: Iterable[tuple[tuple[Traffic, str], int]], guard: Guard
) -> list[Entry]:
    entries: dict[str, list[tuple[Keys, Policy]]] = {}  # by the host of the allow rule
    counts = Counter[tuple[str, bool]]()
    for (traffic, label), count in forbidden:
        then = recorded_guard(traffic, guard)
        if not (decision := judge(policy, traffic, then)).passes:
            continue
        allowed = decision.rules[0].host.text
        made = entries.setdefault(allowed, [])
        keys = next((keys for keys, alone in made if _denies(alone, traffic, then)), None)
        if keys is None:
            narrow = _choices(policy, traffic, label, then) if len(made) < _MOST_NARROW else ()
            whole: Keys = {"host": allowed}
            choices: list[Keys] = [*narrow, whole]
            for keys in choices:
                if (compiled := _compiled(keys)) and _denies(compiled, traffic, then):
                    made.append((keys, compiled))
                    break
        assert keys is not None
        counts[flow(keys), bool(label)] += count

    def evidence(keys: Keys) -> str:
        by = (("a deny rule", counts[flow(keys), True]), ("a person", counts[flow(keys), False]))
        return ", ".join(f"{who} refused it {counted(count, 'time')}" for who, count in by if count)

    listed = (keys for host in sorted(entries) for keys, _ in entries[host])
    return [Entry(keys if len(keys) > 1 else keys["host"], evidence(keys)) for keys in listed]


def _choices(policy: Policy, traffic: Traffic, label: str, guard: Guard) -> Iterator[Keys]:
    """Yield the deny entries that might cover the traffic, best first."""
    asked = traffic.destination
    host: Keys = {"host": asked.host.text}
    if isinstance(asked, Request | Connection):
        ports = [80, 443] if asked.port in (80, 443) else [asked.port]
        handlings = {decide(policy, Connection(asked.host, port), guard).handling for port in ports}
        host |= {"ports": ports}
        if isinstance(asked, Request) and handlings == {Handling.INSPECT}:
            # Rebuild the deny rule from its label, which is a host and perhaps methods and paths.
            if label and not label.endswith("..."):
                words = label.split(" ")[1:]
                methods = [one for word in words if word[:1] != "/" for one in word.split(",")]
                rule: Keys = {"methods": methods, "paths": [word for word in words if word[:1] == "/"]}
                yield host | {key: values for key, values in rule.items() if values}
            if asked.method in METHODS:
                paths: Keys = {"paths": [asked.target]} if plain(asked.target) else {}
                yield host | {"methods": [asked.method]} | paths
    yield host


def _compiled(keys: Keys) -> Policy | None:
    try:
        return parse_policy(Draft(deny=[Entry(keys)]).text(), "a deny entry")
    except OutgateError:
        return None


def _denies(alone: Policy, traffic: Traffic, guard: Guard) -> bool:
    return decide(alone, traffic.destination, guard).rule is not None
