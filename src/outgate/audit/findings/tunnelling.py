"""Detects DNS exfiltration: names that look like encoded data, counted per registered domain.

A name's payload is the part left of the domain that does not read as words, or that whole part if it is very
long. Shannon entropy is useless at this length, since hex scores like English. Equal payloads count once, so
record types, retries and search suffixes add nothing.
"""

import re
from dataclasses import dataclass, field

from outgate.audit.findings.finding import MAX_HOST, SAMPLES, Clock, Evidence, Finding, FindingType, Severity
from outgate.audit.findings.settings import TunnellingSettings, in_domains

MAX_DOMAINS = 32
LONG = 100  # a prefix of this many characters can carry data even as words

_PIECES = re.compile(r"[^._-]+")
_WORD = re.compile(r"(?!.*[b-df-hj-np-tv-xz]{6})[a-z]{1,24}[0-9]{0,3}|[0-9]{1,3}")
_SECOND_LEVELS = frozenset({"ac", "co", "com", "edu", "go", "gov", "ne", "net", "or", "org"})


@dataclass(slots=True)
class _Domain:
    began: float
    # Maps each payload's hash to whether it was ever allowed. The thresholds bound its size.
    payloads: dict[int, bool] = field(default_factory=dict)
    characters: int = 0
    hosts: list[str] = field(default_factory=list)
    events: list[str] = field(default_factory=list)


class Tunnelling:
    __slots__ = ("_clock", "_domains", "_quiet_until", "_settings")

    def __init__(self, settings: TunnellingSettings, clock: Clock) -> None:
        self._settings = settings
        self._clock = clock
        self._domains: dict[str, _Domain] = {}
        self._quiet_until = dict.fromkeys((False, True), float("-inf"))  # keyed by whether allowed

    def named(self, host: str, allowed: bool, id: str | None) -> Finding | None:
        settings = self._settings
        if len(host) <= settings.length or (now := self._clock()) < self._quiet_until[allowed]:
            return None
        host = host[-MAX_HOST:].lower().removesuffix(".")
        prefix, name = split_domain(host)
        if len(prefix) < settings.length or len(payload := _payload(prefix)) < settings.length:
            return None
        if in_domains(host, settings.ignore):
            return None
        domain = self._domain(name, now)
        if (key := hash(payload)) in domain.payloads:
            domain.payloads[key] |= allowed
            return None
        domain.payloads[key] = allowed
        domain.characters += len(payload)
        if len(domain.hosts) < SAMPLES:
            domain.hosts.append(host)
            domain.events += [id] if id and id not in domain.events else []
        if len(domain.payloads) < settings.names or domain.characters < settings.characters:
            return None
        self._domains.clear()
        self._quiet_until[False] = now + settings.window
        if any(domain.payloads.values()):  # a denied decoy must not mask a tunnel that works
            self._quiet_until[True] = now + settings.window
        return self._finding(name, domain, now)

    def _domain(self, name: str, now: float) -> _Domain:
        domains, since = self._domains, now - self._settings.window
        if (domain := domains.get(name)) is None or domain.began <= since:
            if domain is None and len(domains) >= MAX_DOMAINS:
                # Evict the domain with the least data, so that decoys cannot push out the real tunnel.
                del domains[min(domains, key=lambda at: (domains[at].began > since, domains[at].characters))]
            domain = domains[name] = _Domain(now)
        return domain

    def _finding(self, name: str, domain: _Domain, now: float) -> Finding:
        settings, names, allowed = self._settings, len(domain.payloads), sum(domain.payloads.values())
        evidence: Evidence = {
            "names": names,
            "names_threshold": settings.names,
            "characters": domain.characters,
            "characters_threshold": settings.characters,
            "allowed": allowed,
            "seconds": round(now - domain.began, 1),
            "window_seconds": settings.window,
            "events": domain.events,
            "hosts": domain.hosts,
        }
        outcome = f"{allowed} were allowed" if allowed else "all were denied"
        detail = f"The session asked for {names} names under {name} that look like encoded data; {outcome}."
        severity = Severity.HIGH if allowed else Severity.MEDIUM
        return Finding(FindingType.DNS_TUNNELLING, severity, detail, evidence, name)


def looks_encoded(host: str) -> bool:
    """Return whether a canonical name would count towards a finding under the default settings."""
    least = TunnellingSettings.length
    return len(host) > least and len(_payload(split_domain(host)[0])) >= least


def split_domain(host: str) -> tuple[str, str]:
    """Split a name into its prefix and its registered domain (two labels, or three as in example.co.uk)."""
    labels = host.split(".")
    kept = 3 if len(labels) > 2 and len(labels[-1]) == 2 and labels[-2] in _SECOND_LEVELS else 2
    return ".".join(labels[:-kept]), ".".join(labels[-kept:])


def _payload(prefix: str) -> str:
    if len(prefix) >= LONG:
        return prefix
    return "".join([piece for piece in _PIECES.findall(prefix) if not _WORD.fullmatch(piece)])
