"""Matches each request against the presets that might fit its host. A preset with no match is left out."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from posixpath import commonpath

from outgate.audit.replay import Traffic
from outgate.authoring.learning.survey import Site, Survey
from outgate.authoring.writer import Entry
from outgate.base.errors import OutgateError
from outgate.base.text import counted, destination
from outgate.policy.compiled import Policy
from outgate.policy.engine import decide
from outgate.policy.model import Request
from outgate.policy.patterns import WEB_PORTS
from outgate.policy.presets import MAX_HOSTS, presets

_MOST_PREFIXES = 3


@dataclass(slots=True)
class _Offer:
    preset: str
    place: str | None  # of a registry
    policy: Policy
    methods: Counter[str] = field(default_factory=Counter)


class PresetMatcher:
    def __init__(self, survey: Survey) -> None:
        self._guard = survey.guard
        self._offers: dict[str, list[_Offer]] = {}  # by host
        self._all = [
            _Offer(name, None, Policy(name, preset.rules()))
            for name, preset in presets().items()
            if not preset.registry
        ]
        excluded = [
            site
            for site in survey.sites.values()
            if site.guarded or site.tunnelled or survey.doubt(site.host)
        ]
        # A service preset would bring such a host in with it.
        services = [one for one in self._all if not any(one.policy.allow.for_host(x.host) for x in excluded)]
        left_out = {site.host for site in excluded}
        hosts_offered = Counter[str]()
        for name, site in sorted(survey.sites.items()):
            if site.host not in left_out:
                offers = self._offers[name] = [
                    one for one in services if one.policy.allow.for_host(site.host)
                ]
                for offer in _registry_offers(site):
                    hosts_offered[offer.preset] += 1
                    if hosts_offered[offer.preset] <= MAX_HOSTS:
                        offers.append(offer)
                        self._all.append(offer)

    def takes(self, traffic: Traffic, count: int) -> bool:
        asked = traffic.destination
        if isinstance(asked, Request) and not traffic.cut:
            for offer in self._offers.get(asked.host.text, ()):
                if decide(offer.policy, asked, self._guard).passes:
                    offer.methods[asked.method] += count
                    return True
        return False

    def entries(self) -> Iterator[Entry]:
        for name in presets():
            if used := [offer for offer in self._all if offer.preset == name and offer.methods]:
                methods = sum((offer.methods for offer in used), Counter[str]())
                seen = ", ".join(f"{count:,} {method}" for method, count in sorted(methods.items()))
                named = dict.fromkeys(offer.place for offer in used if offer.place)
                places = [place for place in named if "/" not in place or place.split("/")[0] not in named]
                evidence = f"{counted(methods.total(), 'request')}: {seen}"
                yield Entry({"preset": name, "hosts": places} if places else name, evidence)


def _registry_offers(site: Site) -> Iterator[_Offer]:
    for preset, found in sorted(site.registries.items()):
        by_port: dict[int | None, set[str]] = {}
        for port, prefix in found:
            by_port.setdefault(None if port in WEB_PORTS else port, set()).add(prefix)
        for given, prefixes in sorted(by_port.items(), key=str):
            for prefix in _fewest(prefixes, preset):
                place = destination(site.host.text, given) + prefix
                try:
                    yield _Offer(preset, place, Policy(preset, presets()[preset].rules([place])))
                except OutgateError:  # its requests get rules of their own
                    continue


def _fewest(prefixes: set[str], preset: str) -> list[str]:
    if preset == "pypi" and "" in prefixes and len(prefixes) > 1:
        # A wheel's path does not say where its index starts. The whole host is offered only what is left.
        return [*_fewest(prefixes - {""}, preset), ""]
    outer = [one for one in sorted(prefixes) if not any(one.startswith(f"{other}/") for other in prefixes)]
    if len(outer) <= _MOST_PREFIXES:
        return outer
    return [commonpath(outer).rstrip("/")]
