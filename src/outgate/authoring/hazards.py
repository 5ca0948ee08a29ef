"""Identifies hosts that enable exfiltration: shared domains, and services that relay or accept anything.

It works offline: the Public Suffix List comes with its package, and the rest is in hazards.toml. Names must
be canonical, as `parse_host` returns them.
"""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any


@dataclass(frozen=True, slots=True)
class Relay:
    host: str
    kind: str
    risk: str
    needs_write: bool  # GET and HEAD alone hand it nothing that a third party can read
    owned_by_path: bool  # a path with no wildcard reaches one owner


def public_suffix(name: str) -> bool:
    """Whether `*.name` matches names of many owners. That is true of any single label, listed or not."""
    return "." not in name or shared_suffix(name) is not None


def shared_suffix(name: str) -> str | None:
    """Return `name` if anyone can register names right below it, else such a suffix below it, else None."""
    rules, above = _suffixes()
    if name in rules or f"*.{name}" in rules:
        return name
    if f"*.{name.partition('.')[2]}" in rules and f"!{name}" not in rules:
        return name
    return above.get(name)


def relay(host: str) -> str | None:
    """Return the kind of relaying service that the host is, such as "paste site", or None."""
    found = relay_at(host)
    return found.kind if found else None


def relay_at(host: str) -> Relay | None:
    known = relays()
    return next((known[name] for name in (host, *parents(host)) if name in known), None)


def parents(name: str) -> Iterator[str]:
    while name := name.partition(".")[2]:
        yield name


@cache
def relays() -> dict[str, Relay]:
    return {
        host: Relay(
            host,
            group["kind"],
            group["risk"],
            group.get("needs_write", False),
            group.get("owned_by_path", False),
        )
        for group in _data()["relays"]
        for host in group["hosts"]
    }


@cache
def _data() -> dict[str, Any]:
    return tomllib.loads(files(__package__).joinpath("hazards.toml").read_text(encoding="utf-8"))


@cache
def _suffixes() -> tuple[frozenset[str], dict[str, str]]:
    """Return the list's rules, and the shortest suffix below each name, which its package cannot look up."""
    from publicsuffixlist import PSLFILE

    lines = Path(PSLFILE).read_text(encoding="utf-8").splitlines()
    words = (line.split()[0] for line in lines if line.strip() and not line.startswith("//"))
    rules = frozenset((*map(_ascii, words), *_data()["shared"]))
    above: dict[str, str] = {}
    suffixes = (rule.removeprefix("*.") for rule in rules if not rule.startswith("!"))
    for suffix in sorted(suffixes, key=lambda name: (name.count("."), len(name), name)):
        for parent in parents(suffix):
            above.setdefault(parent, suffix)
    return rules, above


def _ascii(rule: str) -> str:
    if rule.isascii():
        return rule
    labels = rule.split(".")
    return ".".join(one if one.isascii() else f"xn--{one.encode('punycode').decode()}" for one in labels)
