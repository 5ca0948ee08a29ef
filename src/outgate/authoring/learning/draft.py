"""Puts the policy together, loads it, and measures how much of the traffic it allows."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass

from outgate.audit.events import Event
from outgate.audit.replay import judge, recorded_guard
from outgate.authoring.learning.allow_list import Listing, listing
from outgate.authoring.learning.preset_matching import PresetMatcher
from outgate.authoring.learning.refusals import denials
from outgate.authoring.learning.rules import Usage
from outgate.authoring.learning.survey import Survey
from outgate.authoring.writer import Draft
from outgate.base.text import counted
from outgate.policy.address_guard import Guard
from outgate.policy.compiled import Policy
from outgate.policy.loader import parse_policy
from outgate.policy.model import Request

_NAME = "learned"
_MOST_NAMED = 20


@dataclass(frozen=True)
class Learned:
    text: str
    decisions: int  # that were read
    traffic: int  # connections and requests that it was to allow
    allowed: int  # those of them that it does
    presets: int
    rules: int
    suggestions: int

    def summary(self) -> str:
        made = f"{counted(self.presets, 'preset')} and {counted(self.rules, 'rule')}"
        told = f"{made} allow {self.allowed:,} of {self.traffic:,} connections and requests"
        return told + (f"; {counted(self.suggestions, 'comment')} to decide on." if self.suggestions else ".")


def learn(events: Iterable[Event], guard: Guard, *, refused_too: bool = False) -> Learned:
    with closing(Survey(guard, refused_too=refused_too)) as survey:
        for event in events:
            survey.see(event)
        matcher = PresetMatcher(survey)
        listed = _listed(survey, matcher)
        draft = Draft(_NAME, includes=list(matcher.entries()), allow=list(listed.entries()))
        draft.deny = denials(_loaded(draft), survey.forbidden, guard)
        policy, traffic, allowed = _loaded(draft), 0, 0
        for each, count in survey.wanted:
            traffic += count
            allowed += count * judge(policy, each, recorded_guard(each, guard)).passes
    draft.header = _header(survey, traffic, allowed)
    draft.footer = _footer(survey)
    suggestions = sum(map(len, listed.apart.values()))
    counts = traffic, allowed, len(draft.includes), len(listed.rules), suggestions
    return Learned(draft.text(), survey.decisions, *counts)


def _listed(survey: Survey, matcher: PresetMatcher) -> Listing:
    wanted: dict[str, Usage] = {}
    unwanted: dict[str, Usage] = {}
    for usages, spool in ((wanted, survey.wanted), (unwanted, survey.unwanted)):
        for traffic, count in spool:
            name = traffic.destination.host.text
            if name not in usages:
                usages[name] = Usage(survey.sites[name].tunnelled)
            if usages is wanted and matcher.takes(traffic, count):
                assert isinstance(traffic.destination, Request)
                usages[name].fitted(traffic.destination.port)
            else:
                usages[name].add(traffic, count)
    return listing(survey, wanted, unwanted)


def _loaded(draft: Draft) -> Policy:
    return parse_policy(draft.text(), "the learned policy")


def _header(survey: Survey, traffic: int, allowed: int) -> list[str]:
    if not survey.decisions:
        return ["There was no traffic to learn from, so this allows nothing."]
    share = f"{allowed:,} of the {traffic:,} connections and requests that it was learned from"
    lines = [
        f"Learned from {counted(survey.decisions, 'decision')}, {survey.first[:19]}Z to {survey.last[:19]}Z.",
        f"It allows {share}" + ("." if allowed == traffic else "; the comments explain the rest."),
        "The traffic chose these rules, so read them before you enforce them.",
    ]
    if survey.overflow:
        lines.append(
            f"There were too many hosts or ports, so {counted(survey.overflow, 'decision')} went unread."
        )
    return lines


def _footer(survey: Survey) -> list[str]:
    bound = sorted(
        (name, sorted(site.obligations)) for name, site in survey.sites.items() if site.obligations
    )
    lines = [f"  {name}: {', '.join(obligations)}" for name, obligations in bound[:_MOST_NAMED]]
    lines += [f"  and {rest:,} more"] if (rest := len(bound[_MOST_NAMED:])) else []
    return (
        ["Obligations are not learned. Copy these from the policy that was in force:", *lines]
        if lines
        else []
    )
