"""The `findings` section. Each detector takes its settings as keys, or only its action as one word."""

import dataclasses
import re
from collections.abc import Callable
from typing import Any

from outgate.audit.findings.finding import FindingType
from outgate.audit.findings.settings import FindingSettings, Response
from outgate.base.units import parse_duration
from outgate.base.yaml import Node, shown
from outgate.config import values
from outgate.policy.hosts import InvalidHost, parse_host

_MAX_THRESHOLD = 100_000  # a detector's memory grows with these
_FACTOR = re.compile(r"[0-9]{1,6}(?:\.[0-9]{1,6})?")


def read_findings(node: Node, what: str) -> FindingSettings:
    defaults = FindingSettings()
    if node.value is None:
        return defaults
    given = node.fields(what, [type.value for type in FindingType])
    return FindingSettings(**{key: _detector(one, key, getattr(defaults, key)) for key, one in given.items()})


def _detector(node: Node, name: str, default: Any) -> Any:
    if not isinstance(node.value, dict):
        return dataclasses.replace(default, action=_action(node, f"`{name}`"))
    given = node.fields(f"`{name}`", [field.name for field in dataclasses.fields(default)])
    return dataclasses.replace(default, **{key: _KEYS[key](one, f"`{key}`") for key, one in given.items()})


def _action(node: Node, what: str) -> Response:
    return Response.OFF if node.text(what).lower() in ("false", "no") else node.choice(what, Response)


def _window(node: Node, what: str) -> float:
    try:
        if (seconds := parse_duration(node.text(what))) >= 1:
            return seconds
    except ValueError:
        pass
    raise node.error(f"{what} cannot be {shown(node.text(what))}; write a time of 1s or more, such as 10m")


def _threshold(node: Node, what: str) -> int:
    if (number := values.count(node, what)) > _MAX_THRESHOLD:
        raise node.error(
            f"{what} can be at most {_MAX_THRESHOLD:,}; to have no findings, write `action: off`"
        )
    return number


def _factor(node: Node, what: str) -> float:
    if not _FACTOR.fullmatch(text := node.text(what)) or float(text) < 1:
        raise node.error(f"{what} cannot be {shown(text)}; write a number of 1 or more, such as 4")
    return float(text)


def _domains(node: Node, what: str) -> tuple[str, ...]:
    domains = []
    for entry in node.items():
        try:
            domains.append(parse_host(entry.text(what).removeprefix("*.")).text)
        except InvalidHost:
            problem = f"{what} cannot take {shown(entry.text(what))}; write a domain, such as cdn.example.com"
            raise entry.error(problem) from None
    return tuple(domains)


_KEYS: dict[str, Callable[[Node, str], object]] = {
    "action": _action,
    "window": _window,
    "denials": _threshold,
    "names": _threshold,
    "characters": _threshold,
    "length": _threshold,
    "ignore": _domains,
    "destinations": Node.flag,
    "factor": _factor,
    "min_requests": values.count,
    "min_upload": values.size,
    "size": values.size,
}
