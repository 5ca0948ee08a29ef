"""Selects events. An event must pass every filter, and passes one by matching any of its values."""

import fnmatch
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from enum import StrEnum

import idna

from outgate.audit.events import Event, Kind
from outgate.base.errors import OutgateError
from outgate.base.units import parse_duration
from outgate.policy.model import Reason, Verdict


class Filter:
    """A predicate on events, built from command-line values.

    A value that could never match raises OutgateError.
    """

    def __init__(
        self,
        *,
        sessions: Sequence[str] = (),
        verdicts: Sequence[str] = (),
        kinds: Sequence[str] = (),
        reasons: Sequence[str] = (),
        hosts: Sequence[str] = (),
        since: str | None = None,
        until: str | None = None,
        shadow: bool = False,
    ) -> None:
        wanted = {
            "session": _split(sessions),
            "verdict": _choices(verdicts, Verdict, "--verdict"),
            "kind": _choices(kinds, Kind, "--kind"),
            "reason": _choices(reasons, Reason, "--reason"),
        }
        self._wanted = [(name, values) for name, values in wanted.items() if values]
        self._shadow = shadow
        patterns = [_host_pattern(host) for host in _split(hosts)]
        self._host = re.compile("|".join(patterns), re.IGNORECASE) if patterns else None
        self.since = None if since is None else _moment(since, "--since")
        self.until = None if until is None else _moment(until, "--until")
        if self.since and self.until and self.since > self.until:
            raise OutgateError("--since is later than --until, so nothing could match; swap them.")

    def __call__(self, event: Event, *, any_verdict: bool = False) -> bool:
        if (self.since and event["time"] < self.since) or (self.until and event["time"] >= self.until):
            return False
        if self._host and not (isinstance(host := event.get("host"), str) and self._host.match(host)):
            return False
        if self._shadow and "shadow" not in event:
            return False
        return all(
            event.get(name) in values or (any_verdict and name == "verdict") for name, values in self._wanted
        )


def _split(texts: Sequence[str]) -> list[str]:
    return [part.strip() for text in texts for part in text.split(",")]


def _choices(texts: Sequence[str], known: type[StrEnum], flag: str) -> list[str]:
    values = [text.lower().replace("-", "_") for text in _split(texts)]
    for value in values:
        if value not in known:
            raise OutgateError(f"{flag} does not know {value!r}; use one of {', '.join(known)}.")
    return values


def _host_pattern(text: str) -> str:
    """Translate a host glob into a regular expression over canonical names, which the journal stores."""
    try:
        labels = [
            label if label.isascii() else idna.encode(label, uts46=True).decode()
            for label in text.strip("[]").removesuffix(".").split(".")
        ]
    except UnicodeError:
        labels = []
    if not any(labels) or "/" in text:
        raise OutgateError(
            f"--host cannot use {text!r}; give a name such as api.example.com or '*.example.com'."
        )
    return fnmatch.translate(".".join(labels))


def _moment(text: str, flag: str) -> str:
    """Convert an age or a date into the journal's time format."""
    try:
        try:
            moment = datetime.now(UTC) - timedelta(seconds=parse_duration(text))
        except ValueError:
            moment = datetime.fromisoformat(text.strip().upper())
            moment = moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError) as error:
        raise OutgateError(
            f"{flag} cannot use {text!r}; give an age such as 15m or 7d, or a time such as 2026-01-31T09:00Z."
        ) from error
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
