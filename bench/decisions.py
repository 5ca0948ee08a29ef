"""The decision function alone, in this process.

Every size of policy has the same mix of rules, and gets the same mix of requests. They go first to 10 hosts,
so that only the number of rules differs; then to up to 1,000, which adds the processor's cache misses.
"""

import contextlib
import time

from bench.model import Failed, Sample
from outgate.policy.address_guard import Guard
from outgate.policy.engine import decide
from outgate.policy.hosts import parse_host
from outgate.policy.loader import parse_policy
from outgate.policy.model import Reason, Request

_REQUESTS = 1000
_PATH = "/v1/items"
# A rule's list and text, a host to ask for, and the reason that it must get. {n} numbers the group.
_GROUP = (
    ("allow", "name{n}.example.com", "name{n}.example.com", Reason.ALLOWED),
    ("allow", '"*.zone{n}.example.com"', "a.b.zone{n}.example.com", Reason.ALLOWED),
    (
        "allow",
        '{{host: api{n}.example.com, methods: [GET], paths: ["/v1/**"]}}',
        "api{n}.example.com",
        Reason.ALLOWED,
    ),
    ("deny", "bad.zone{n}.example.com", "bad.zone{n}.example.com", Reason.DENIED_BY_RULE),
    ("allow", "near{n}.example.com", "miss{n}.example.com", Reason.HOST_NOT_ALLOWED),
)


@contextlib.contextmanager
def among(rule_count, stage, settings):
    groups = [f"{number:06}" for number in range(rule_count // len(_GROUP))]
    policy, guard = _policy(groups), Guard()
    few, spread = _cases([groups[0], groups[-1]]), _cases(groups)

    def verified(request, reason):
        if (got := decide(policy, request, guard).reason) is not reason:
            raise Failed(f"{request.host} got {got}, not {reason}")

    def timed(case):
        began = time.perf_counter()
        verified(*case)
        return time.perf_counter() - began

    def cpu_each(cases):
        count, began, end = 0, time.thread_time(), time.perf_counter() + settings.seconds
        while time.perf_counter() < end or not count:
            for request, reason in cases:
                verified(request, reason)
            count += len(cases)
        return 1e6 * (time.thread_time() - began) / count

    def turn():
        # Latencies get their own pass, because reading the clock is expensive compared with a decision.
        return Sample((cpu_each(few), cpu_each(spread)), [timed(case) for case in spread])

    for case in few + spread:
        verified(*case)
    yield turn


def _cases(groups):
    asked = _REQUESTS // len(_GROUP)
    return [
        (Request(parse_host(host.format(n=groups[index * len(groups) // asked])), 443, "GET", _PATH), reason)
        for index in range(asked)
        for _, _, host, reason in _GROUP
    ]


def _policy(groups):
    lists = {"allow": [], "deny": []}
    for group in groups:
        for key, rule, _, _ in _GROUP:
            lists[key].append(f"  - {rule.format(n=group)}\n")
    text = "".join(f"{key}:\n{''.join(rules)}" for key, rules in lists.items())
    return parse_policy(f"version: 1\n{text}", "the benchmark's policy")
