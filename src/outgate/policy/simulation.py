"""Predicts the gateway's decision for a probe.

It makes the same checks in the same order, without sockets.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from outgate.policy import risk_score
from outgate.policy.address_guard import Guard
from outgate.policy.baselines import Baseline
from outgate.policy.compiled import Policy
from outgate.policy.decision import Decision, refusal
from outgate.policy.hosts import InvalidHost, IPAddress, parse_authority
from outgate.policy.layers import Layer, check_address, decide, stack
from outgate.policy.leaks import DEFAULT_LEAKS, Leaks, strictest
from outgate.policy.model import Connection, Handling, Reason, Request
from outgate.policy.normalization import Interpretations
from outgate.policy.probes import Probe
from outgate.policy.rules import LOOPBACK, Rule


@dataclass(frozen=True, slots=True)
class Outcome:
    """The predicted decision for a probe, with what it was based on."""

    decision: Decision
    destination: Connection | Request | None = None  # what was judged last; None if the host is malformed
    address: IPAddress | None = None  # what would be dialled, if that is known
    leaks: Leaks = DEFAULT_LEAKS

    @property
    def goes_on(self) -> bool:
        """Return whether the traffic passes, either at once or after approval."""
        return _goes_on(self.decision)

    @property
    def score(self) -> int | None:
        """Return the blast-radius score, even if nothing depends on it.

        A refusal or a bare inspected connection has none.
        """
        decision, destination = self.decision, self.destination
        request = Interpretations(destination) if isinstance(destination, Request) else None
        if not self.goes_on or (request is None and decision.handling is Handling.INSPECT):
            return None
        if decision.obligations is not None:
            return decision.obligations.score
        return risk_score.score(request, credential=False, impacts=(), reversible=True)


@dataclass(frozen=True, slots=True)
class RuleMatch:
    """Says whether one rule matched a probe, and why."""

    rule: Rule
    matched: bool
    note: str


def judge(policy: Policy, probe: Probe, guard: Guard, *, dry_run: bool = False) -> Outcome:
    """Judge a probe under one policy."""
    return judge_layers(stack(policy, dry_run=dry_run), probe, guard)


def judge_layers(layers: Sequence[Layer], probe: Probe, guard: Guard) -> Outcome:
    """Judge a probe's connection, and then its request if the gateway would see that."""
    leaks = strictest([layer.policy.leaks for layer in layers])
    try:
        host, port = parse_authority(probe.authority, probe.default_port)
    except InvalidHost as error:
        return Outcome(refusal(Reason.INVALID_HOST, f"The destination is malformed: {error}."), leaks=leaks)
    address = host.address or probe.address or (LOOPBACK if host.is_localhost else None)
    if any(host.text in layer.policy.loopback_names for layer in layers):
        address = LOOPBACK

    upgrade = "websocket" if probe.scheme in ("ws", "wss") else None
    request = Request(host, port, probe.method, probe.target, upgrade=upgrade)

    def admit(destination: Connection | Request) -> Outcome:
        decision = decide(layers, destination, guard)
        if probe.scheme is not None and _goes_on(decision) and decision.handling is Handling.INSPECT:
            destination = request  # `explain` describes the request, even if the address is refused
        if _goes_on(decision) and address is not None:
            decision = check_address(layers, decision, address, port, guard) or decision
        return Outcome(decision, destination, address, leaks)

    if probe.scheme == "http":
        return admit(request)
    connection = admit(Connection(host, port))
    handling = connection.decision.handling
    if probe.scheme is None or not connection.goes_on:
        return connection
    if handling is Handling.INSPECT:
        return admit(request)
    if handling is Handling.TUNNEL and probe.scheme == "ws":  # plain HTTP in a tunnel is inspected
        inside = admit(request)
        return connection if connection.decision.asks and inside.goes_on else inside
    return connection


def _goes_on(decision: Decision) -> bool:
    return decision.passes or decision.asks


def explain(policy: Policy, outcome: Outcome) -> list[RuleMatch]:
    """Explain every rule for the host or its address: deny rules first, then the most specific host first."""
    destination = outcome.destination
    if destination is None:
        return []
    entries = policy.deny.for_host(destination.host)
    if destination.host.address is None and outcome.address is not None:
        entries += policy.deny.for_address(outcome.address)
    entries += policy.allow.for_host(destination.host)
    interpretations = Interpretations(destination) if isinstance(destination, Request) else None
    return [_part(rule, destination, interpretations) for entry in entries for rule in entry.rules]


def _part(
    rule: Rule, destination: Connection | Request, interpretations: Interpretations | None
) -> RuleMatch:
    if destination.port not in rule.ports:
        return RuleMatch(rule, False, f"covers port {rule.ports}, not {destination.port}")
    if rule.host.network is not None and destination.host.address is None:
        return RuleMatch(rule, True, "matches the address")
    if interpretations is None:
        if rule.judges_requests:
            return RuleMatch(rule, not rule.denies, "covers the host and port, and judges each request")
    elif rule.denies:
        if not rule.may_match(interpretations):
            return RuleMatch(rule, False, "covers other methods or paths")
    elif mismatch := rule.mismatch(interpretations):
        binds = (rule.binds or rule.injected_only) and rule.may_match(interpretations)
        return RuleMatch(
            rule, False, f"the request {mismatch}" + ("; its obligations still apply" if binds else "")
        )
    return RuleMatch(rule, True, "matches")


def judge_under(
    baselines: Sequence[Baseline], policy: Policy, probe: Probe, guard: Guard, *, dry_run: bool = False
) -> Outcome:
    """Return what a gateway with these baselines would decide. `dry_run` relaxes only `policy`."""
    return judge_layers(stack(policy, dry_run=dry_run, baselines=baselines), probe, guard)
