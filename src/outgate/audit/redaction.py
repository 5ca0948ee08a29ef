"""Removes credentials from an event's fields, before anything truncates, counts or stores them."""

from collections.abc import Callable, Mapping
from enum import Enum

from outgate.audit.events import Event

type Redact = Callable[[str], str]

# The gateway generates these fields itself. Most differ in every event, so they are the costliest to scan.
_GENERATED = frozenset(
    {"source", "address", "query", "arguments", "body_sha256", "request", "policy", "secret"}
)


def redacted(fields: Mapping[str, object], redact: Redact) -> Event:
    """Return a redacted copy of the fields, without those that are None."""
    event: Event = {}
    for name, value in fields.items():
        if type(value) is str:
            event[name] = value if name in _GENERATED else redact(value)
        elif value is not None:
            event[name] = value if type(value) is int else _nested(value, redact)
    return event


def _nested(value: object, redact: Redact) -> object:
    if value is None or isinstance(value, Enum | int | float):
        return value
    if isinstance(value, Mapping):
        return {_nested(key, redact): _nested(item, redact) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_nested(item, redact) for item in value]
    return redact(str(value))
