"""The decision function for one policy. It is pure, and serves the proxy, the resolver and `outgate check`.

The checks run in this order:
- The address guard refuses metadata names and forbidden IP literals (SSRF).
- Deny rules refuse what they match under any interpretation.
- Allow rules must cover the host, port, protocol and request. Dry-run turns only these refusals into
  `would_deny`.
- What passes gets its obligations, and becomes `ask` if it needs approval. So an approval undoes no refusal.

A name's addresses are not known yet. The caller must pass each one to `check_address` before using it.
"""

from collections.abc import Sequence
from dataclasses import replace

from outgate.policy.address_guard import METADATA_NAMES, Guard
from outgate.policy.compiled import Policy
from outgate.policy.decision import Decision, refusal
from outgate.policy.hosts import Host, IPAddress, IPNetwork, authority
from outgate.policy.index import HostRules, PortRules, grants
from outgate.policy.model import Connection, Destination, Handling, Mode, Query, Reason, Request, Verdict
from outgate.policy.normalization import Interpretations
from outgate.policy.obligation_matching import apply_obligations, may_ask, withholds_name
from outgate.policy.rules import Rule

_ALLOWED = "The policy allows it."


def decide(
    policy: Policy, destination: Destination, guard: Guard, *, dry_run: bool = False, inspected: bool = False
) -> Decision:
    """Decide on a DNS query, a connection or a request.

    `inspected` says that another policy has the connection inspected, whatever this policy's handling is.
    """
    host = destination.host
    if host.text in METADATA_NAMES:
        return refusal(Reason.METADATA_ADDRESS, f"{host} is a cloud metadata name, which no policy can open.")
    dry_run = dry_run or policy.mode is Mode.DRY_RUN
    if isinstance(destination, Query):
        return _query(policy, destination, guard, dry_run)
    if host.address is None:
        return _traffic(policy, destination, dry_run, inspected)
    port = destination.port
    widest = tuple(net for rules in _on_port(policy.allow.for_host(host), port) for net in rules.private)
    if refused := _guard_refusal(guard, host.address, port, widest):
        return refused
    decision = _traffic(policy, destination, dry_run, inspected)
    if decision.verdict is Verdict.DENY:
        return decision
    # Only the rules that matched in full may open the address.
    return _guard_refusal(guard, host.address, port, decision.private) or replace(decision, literal=True)


def check_address(
    policy: Policy, decision: Decision, address: IPAddress, port: int | None, guard: Guard
) -> Decision | None:
    """Check an address that an allowed name resolved to. Return the refusal, or None if it may be used.

    This stops DNS rebinding and SSRF through a name: whoever controls an allowed name's DNS can point it at
    any address. `port` is None for a DNS answer.
    """
    if refused := guard.why_refused(address, port, decision.private):
        # The address stays out of the detail, or a client could map a private network by its names.
        return refusal(refused[0], f"The host resolves to {refused[1]}.")
    for entry in policy.deny.for_address(address):
        if port is None:
            if entry.total:
                return _denied(entry.total, "the address that the name resolves to")
        elif rules := entry.on_port(port):
            if rules.blanket:
                return _denied(rules.blanket[0], "the address that the host resolves to")
            # A name's address is known only when it is dialled, and later requests reuse the connection.
            if not decision.literal:
                return _denied(rules.rules[0], "some requests to the host's address, so no name may reach it")
    return None


def _query(policy: Policy, query: Query, guard: Guard, dry_run: bool) -> Decision:
    host = query.host
    if host.address is not None:
        return _guard_refusal(guard, host.address, None, ()) or refusal(
            Reason.HOST_NOT_ALLOWED, f"{host} is an address, not a name to look up."
        )
    for entry in policy.deny.for_host(host):
        if entry.total:
            return _denied(entry.total, host.text)
    entries = policy.allow.for_host(host)
    if matched := [rules for entry in entries if (rules := entry.by_record_type.get(query.record_type))]:
        if policy.has_obligations and withholds_name(policy, host):
            detail = f"All traffic to {host} needs approval, so its name is not looked up before."
            return _uncovered(Reason.APPROVAL_REQUIRED, detail, dry_run, Handling.INSPECT)
        return _allowed_by(matched, Handling.INSPECT)
    if entries:
        detail = f"No rule for {host} lists this record type under `dns_types`."
        return _uncovered(Reason.REQUEST_NOT_ALLOWED, detail, dry_run, Handling.INSPECT)
    return _uncovered(Reason.HOST_NOT_ALLOWED, _unlisted(policy, host), dry_run, Handling.INSPECT)


def _traffic(policy: Policy, traffic: Connection | Request, dry_run: bool, inspected: bool) -> Decision:
    host, port = traffic.host, traffic.port
    interpretations = Interpretations(traffic) if isinstance(traffic, Request) else None
    opaque = isinstance(traffic, Connection) and traffic.opaque
    denying = _on_port(policy.deny.for_host(host), port)
    if denying and (rule := _matching_deny_rule(denying, interpretations)):
        what = "this request to " if rule.judges_requests else ""
        return _denied(rule, what + authority(host, port))

    entries = policy.allow.for_host(host)
    covering = _on_port(entries, port)
    handling = covering[0].handling if covering else policy.handling
    if denying or inspected:  # the remaining deny rules name methods or paths, which a tunnel would hide
        handling = Handling.INSPECT

    unlisted = not entries and may_ask(policy, host) and (handling is Handling.RAW or not opaque)

    # These two hold in dry-run too: another protocol would carry requests past the deny rules unseen.
    if covering or dry_run or unlisted:
        if opaque and denying:
            detail = f"A deny rule limits requests to {authority(host, port)}, so only HTTP may go there."
            return refusal(Reason.PROTOCOL_NOT_ALLOWED, detail, denying[0].rules[0].label)
        if interpretations and interpretations.request.upgrade not in (None, "websocket"):
            return refusal(Reason.PROTOCOL_NOT_ALLOWED, "A request may upgrade only to WebSocket.")

    if unlisted:
        decision = Decision(Verdict.ALLOW, Reason.ALLOWED, handling=handling)
    elif not covering:
        handling = Handling.RAW if opaque else handling
        decision = _without_rule(policy, traffic, bool(entries), dry_run, handling)
    elif opaque and handling is not Handling.RAW:
        detail = f"Traffic to {authority(host, port)} that is not TLS or HTTP needs `handling: raw`."
        # Dry-run does not relax this under a binding rule, since raw bytes would skip its obligations.
        relaxed = dry_run and not any(rules.binding for rules in covering)
        decision = _uncovered(Reason.PROTOCOL_NOT_ALLOWED, detail, relaxed, Handling.RAW, covering)
    elif interpretations:
        decision = _request(covering, interpretations, handling, dry_run)
    else:
        decision = _allowed_by(covering, handling)
    if policy.has_obligations and decision.passes:
        return apply_obligations(policy, traffic, decision, covering, interpretations, unlisted)
    return decision


def _matching_deny_rule(denying: list[PortRules], interpretations: Interpretations | None) -> Rule | None:
    """Return the deny rule that matches, if there is one."""
    for rules in denying:
        if rules.blanket:
            return rules.blanket[0]
    if interpretations is not None:
        for rules in denying:
            if rules.binding and (rule := next(rules.binding.reaching(interpretations), None)):
                return rule
    return None


def _request(
    covering: list[PortRules], interpretations: Interpretations, handling: Handling, dry_run: bool
) -> Decision:
    if len(covering) == 1 and covering[0].plain:
        return _allowed_by(covering, handling)
    matched = []
    mismatches = []
    private: tuple[IPNetwork, ...] = ()
    for rules in covering:
        # A rule must match every interpretation, so the first one is enough to look it up.
        for rule in rules.candidates(interpretations.paths()[:1]) if rules.indexed else rules.rules:
            if mismatch := rule.mismatch(interpretations):
                mismatches.append(mismatch)
            else:
                matched.append(rule)
                private += rule.private
    if matched:
        return Decision(
            Verdict.ALLOW, Reason.ALLOWED, matched[0].label, _ALLOWED, handling, tuple(matched), private
        )
    # The longer explanations come from the rules that got further.
    why = max(mismatches, key=len, default="has a path that is not allowed")
    detail = f"The request to {authority(interpretations.request.host, interpretations.request.port)} {why}."
    return _uncovered(Reason.REQUEST_NOT_ALLOWED, detail, dry_run, handling, covering)


def _without_rule(
    policy: Policy, traffic: Connection | Request, listed: bool, dry_run: bool, handling: Handling
) -> Decision:
    host = traffic.host
    if listed:
        detail = f"The policy allows {host}, but not on port {traffic.port}."
        return _uncovered(Reason.PORT_NOT_ALLOWED, detail, dry_run, handling)
    if policy.allow.star and host.is_localhost:
        return refusal(
            Reason.PRIVATE_ADDRESS, f"{host} is loopback, so it needs its own rule with `private`."
        )
    return _uncovered(Reason.HOST_NOT_ALLOWED, _unlisted(policy, host), dry_run, handling)


def _unlisted(policy: Policy, host: Host) -> str:
    if host.address is not None:
        return f"No allow rule covers {host}; an IP address needs an address rule."
    if policy.allow.star:
        return f'No allow rule covers {host}; "*" covers only public names.'
    return f"No allow rule covers {host}."


def _on_port(entries: list[HostRules], port: int) -> list[PortRules]:
    return [rules for entry in entries if (rules := entry.on_port(port))]


def _guard_refusal(
    guard: Guard, address: IPAddress, port: int | None, private: tuple[IPNetwork, ...]
) -> Decision | None:
    refused = guard.why_refused(address, port, private)
    return None if refused is None else refusal(refused[0], f"{address} is {refused[1]}.")


def _allowed_by(matched: list[PortRules], handling: Handling) -> Decision:
    first = matched[0]
    if len(matched) == 1 and (known := first.allowed) is not None and known.handling is handling:
        return known
    rules, private = first.rules, first.private
    for wider in matched[1:]:
        rules += wider.rules
        private += wider.private
    decision = Decision(Verdict.ALLOW, Reason.ALLOWED, rules[0].label, _ALLOWED, handling, rules, private)
    if len(matched) == 1:
        first.allowed = decision
    return decision


def _denied(rule: Rule, what: str) -> Decision:
    return refusal(Reason.DENIED_BY_RULE, f"A deny rule covers {what}.", rule.label)


def _uncovered(
    reason: Reason, detail: str, dry_run: bool, handling: Handling, covering: Sequence[PortRules] = ()
) -> Decision:
    """Refuse traffic that no allow rule covers, or mark it `would_deny` in dry-run.

    In dry-run, the rules `covering` its host and port still open their `private` ranges.
    """
    if not dry_run:
        return refusal(reason, detail)
    private = grants(rule for rules in covering for rule in rules.rules)
    return Decision(Verdict.WOULD_DENY, reason, None, detail, handling, private=private)
