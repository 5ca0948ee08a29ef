"""Takes credentials out of an event's fields, before anything cuts, counts or stores them."""

from collections.abc import Callable, Mapping
from enum import Enum

from outgate.audit.events import Event

type Redact = Callable[[str], str]

# The gateway makes these itself. Most differ from event to event, so searching them would cost the most.
_GENERATED = frozenset(
    {"source", "address", "query", "arguments", "body_sha256", "request", "policy", "secret"}
)


def redacted(fields: Mapping[str, object], redact: Redact) -> Event:
    """A copy without the fields that are None."""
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
