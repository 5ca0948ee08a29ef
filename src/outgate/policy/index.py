"""Finds the rules for a host, a port and a path, at a cost that does not grow with the number of rules.

A RuleIndex holds one HostRules for each host pattern. That is split into one PortRules for each run of ports
that the same rules cover. These are built on first use and kept, and the rules bound their number. In a large
policy each object that a decision touches is a CPU cache miss, so a typical decision touches few.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from outgate.policy.decision import Decision
from outgate.policy.globs import PrefixIndex
from outgate.policy.hosts import Host, IPAddress, IPNetwork, unwrap
from outgate.policy.normalization import Interpretations
from outgate.policy.patterns import ALL_PORTS, HostPattern
from outgate.policy.rules import Rule

_FEW = 4
_NOT_ASKED = (-1, None)
# Names under these never belong to the public DNS; `arpa` holds the reverse lookups.
_LOCAL_ENDINGS = (".arpa", ".internal", ".local", ".localdomain", ".localhost", ".onion")


def is_public_name(name: str) -> bool:
    """Return whether the name can exist in public DNS. The allow rule "*" covers only such names."""
    return "." in name and not name.endswith(_LOCAL_ENDINGS)


def grants(rules: Iterable[Rule]) -> tuple[IPNetwork, ...]:
    """Return the private ranges that these rules open together."""
    return tuple(dict.fromkeys(network for rule in rules for network in rule.private))


class LooseRules:
    """The deny rules and binding rules, which apply if they match under any interpretation."""

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self._pathless = [rule for rule in rules if rule.loose_paths is None or rule.loose_paths.everything]
        self.unconditional = [rule for rule in self._pathless if not rule.methods]
        self._indexed = len(rules) - len(self._pathless) > _FEW

    def reaching(self, interpretations: Interpretations) -> Iterator[Rule]:
        rules: Iterable[Rule] = self.rules
        if self._indexed and (paths := interpretations.lenient_paths()):
            found = (rule for path in paths for rule in self._by_prefix.find(path))
            rules = dict.fromkeys((*found, *self._pathless))
        return (rule for rule in rules if rule.may_match(interpretations))

    @cached_property
    def _by_prefix(self) -> PrefixIndex[Rule]:
        return PrefixIndex(
            (glob.prefix, rule) for rule in self.rules if rule.loose_paths for glob in rule.loose_paths.globs
        )


class PortRules:
    """The rules of one host pattern that cover one port. There is always at least one."""

    __slots__ = (
        "__dict__",
        "_pathless",
        "allowed",
        "binding",
        "blanket",
        "handling",
        "indexed",
        "plain",
        "private",
        "rules",
    )

    def __init__(self, rules: tuple[Rule, ...]) -> None:
        self.rules = rules
        self.handling = rules[0].handling
        self.allowed: Decision | None = None  # the cached decision for when exactly these rules match
        self.private = grants(rules)
        self.blanket = tuple(rule for rule in rules if not rule.judges_requests)
        self.plain = len(self.blanket) == len(rules)  # each of them covers every request
        self._pathless = [rule for rule in rules if rule.path_set is None or rule.path_set.everything]
        self.indexed = len(rules) - len(self._pathless) > _FEW
        binding = tuple(rule for rule in rules if rule.denies or rule.binds)
        self.binding = LooseRules(binding) if binding else None

    @cached_property
    def injected_only(self) -> LooseRules:
        return LooseRules(tuple(rule for rule in self.rules if rule.injected_only))

    def candidates(self, paths: Sequence[bytes]) -> Sequence[Rule]:
        """Return the rules that might match one of `paths`."""
        found = (rule for path in paths for rule in self._by_prefix.find(path))
        return list(dict.fromkeys((*found, *self._pathless)))

    @cached_property
    def _by_prefix(self) -> PrefixIndex[Rule]:
        return PrefixIndex(
            (glob.prefix, rule) for rule in self.rules if rule.path_set for glob in rule.path_set.globs
        )


class HostRules:
    """The rules that share one host pattern."""

    __slots__ = ("__dict__", "_last", "rules")

    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self._last: tuple[int, PortRules | None] = _NOT_ASKED  # one tuple, so threads see it whole

    def on_port(self, port: int) -> PortRules | None:
        last_port, found = self._last
        if port != last_port:
            run = bisect_right(self._edges, port)
            if run not in self._runs:
                rules = tuple(rule for rule in self.rules if port in rule.ports)
                self._runs[run] = PortRules(rules) if rules else None
            found = self._runs[run]
            self._last = port, found
        return found

    @cached_property
    def total(self) -> Rule | None:
        """Return a rule that covers every port and request, if there is one."""
        return next((r for r in self.rules if r.ports == ALL_PORTS and not r.judges_requests), None)

    @cached_property
    def by_record_type(self) -> dict[str, PortRules]:
        types: dict[str, list[Rule]] = {}
        for rule in self.rules:
            for record_type in {"A", "AAAA"} | rule.dns_types:
                types.setdefault(record_type, []).append(rule)
        return {record_type: PortRules(tuple(rules)) for record_type, rules in types.items()}

    @cached_property
    def _edges(self) -> list[int]:
        return sorted(
            {edge for r in self.rules for first, last in r.ports.spans for edge in (first, last + 1)}
        )

    @cached_property
    def _runs(self) -> dict[int, PortRules | None]:
        return {}


class RuleIndex:
    """Indexes either the allow rules or the deny rules. Every lookup returns the most specific host first."""

    def __init__(self, rules: Iterable[Rule], *, denies: bool) -> None:
        self.by_pattern: dict[str, HostRules] = {}
        self._denies = denies
        self._suffixes: dict[str, HostRules] = {}
        ranges: dict[int, dict[int, dict[int, HostRules]]] = {4: {}, 6: {}}
        for rule in rules:
            text, network = rule.host.text, rule.host.network
            if text not in self.by_pattern:
                entry = self.by_pattern[text] = HostRules()
                if network is not None:
                    spare = network.max_prefixlen - network.prefixlen
                    table = ranges[network.version].setdefault(spare, {})
                    table[int(network.network_address) >> spare] = entry
                elif text.startswith("*."):
                    self._suffixes[text[2:]] = entry
            self.by_pattern[text].rules.append(rule)
        self._ranges = {version: sorted(tables.items()) for version, tables in ranges.items()}
        self._has_ranges = any(ranges.values())
        self.star = self.by_pattern.get("*")

    def for_host(self, host: Host) -> list[HostRules]:
        if not self.by_pattern:
            return []
        if host.address is None:
            return self._for_name(host.text)
        return self.for_address(host.address) + self._star_for_addresses()

    def for_address(self, address: IPAddress, spare_bits: int = 0) -> list[HostRules]:
        """Return the address rules that contain the whole range that `address`'s last `spare_bits` span."""
        if not self._has_ranges:
            return []
        address = unwrap(address)
        number = int(address)
        return [
            entry
            for spare, table in self._ranges[address.version]
            if spare >= spare_bits and (entry := table.get(number >> spare))
        ]

    def around(self, pattern: HostPattern) -> list[HostRules]:
        """Return the entries that cover every host that `pattern` does."""
        if (network := pattern.network) is None:
            return self._for_name(pattern.text)
        spare_bits = network.max_prefixlen - network.prefixlen
        return self.for_address(network.network_address, spare_bits) + self._star_for_addresses()

    def _for_name(self, name: str) -> list[HostRules]:
        exact = self.by_pattern.get(name)
        found = [exact] if exact else []
        if self._suffixes:
            suffix = name
            while suffix := suffix.partition(".")[2]:
                if entry := self._suffixes.get(suffix):
                    found.append(entry)
        if self.star and (self._denies or is_public_name(name)):
            found.append(self.star)
        return found

    def _star_for_addresses(self) -> list[HostRules]:
        # Under `deny`, "*" is every host, or an IP literal would be a way around it.
        return [self.star] if self.star and self._denies else []
