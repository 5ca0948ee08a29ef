"""Answers names from the host's /etc/hosts, which is reread within a second of a change.

A name in the file is never sent upstream, for either address family. Its addresses get the same SSRF check as
any others.
"""

import ipaddress
from collections.abc import Iterator
from pathlib import Path

from outgate.policy.hosts import IPAddress
from outgate.resolver.answers import AAAA, MAX_RECORDS, A, Answer, Outcome

_RECHECK_SECONDS = 1


class HostsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._answers: dict[tuple[str, int], Answer] = {}
        self._version: tuple[int, ...] | None = None
        self._recheck_at = float("-inf")

    def answer(self, key: tuple[str, int], now: float) -> Answer | None:
        """Return the answer for a name and a record type, if the file has one."""
        if now >= self._recheck_at:
            self._recheck_at = now + _RECHECK_SECONDS
            self._refresh()
        return self._answers.get(key)

    def _refresh(self) -> None:
        try:
            stat = self._path.stat()
            version = (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            if version != self._version:
                self._answers = _parse(self._path.read_text(encoding="utf-8-sig", errors="replace"))
                self._version = version
        except FileNotFoundError:
            self._answers, self._version = {}, None
        except OSError:
            return  # a shortage of descriptors must not send local names upstream


def _parse(text: str) -> dict[tuple[str, int], Answer]:
    table: dict[str, dict[IPAddress, None]] = {}
    for name, address in _entries(text):
        table.setdefault(name, {})[address] = None
    answers = {}
    for name, listed in table.items():
        for record_type, version in ((A, 4), (AAAA, 6)):
            addresses = tuple(address for address in listed if address.version == version)[:MAX_RECORDS]
            records = tuple(address.packed for address in addresses)
            answers[name, record_type] = Answer(Outcome.EXISTS, _RECHECK_SECONDS, records, addresses)
    return answers


def _entries(text: str) -> Iterator[tuple[str, IPAddress]]:
    for line in text.splitlines():
        words = line.partition("#")[0].split()
        if not words or "%" in words[0]:
            continue
        try:
            address = ipaddress.ip_address(words[0])
        except ValueError:
            continue
        for name in words[1:]:
            yield name.lower().removesuffix("."), address
