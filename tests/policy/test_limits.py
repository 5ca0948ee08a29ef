import pytest

from outgate.base.errors import OutgateError
from outgate.policy.limits import Limit, Measure
from outgate.policy.loader import load_policy
from tests.policy.asking import policy


@pytest.mark.parametrize(
    ("measure", "text", "amount", "period", "spelled"),
    [
        ("requests", "600/min", 600, 60, "600/min"),
        ("requests", "10 / Second", 10, 1, "10/s"),
        ("dns", "5/600s", 5, 600, "5/10min"),
        ("names", "50", 50, None, "50"),
        ("connections", "256", 256, None, "256"),
        ("upload", "2048 MiB/24h", 2**31, 86400, "2GiB/day"),
        ("download", "20GB", 20 * 10**9, None, "20GB"),
        ("bandwidth", "0.5MiB/s", 2**19, 1, "512KiB/s"),
        ("refusals", "100/hour", 100, 3600, "100/hour"),
        ("journal", "1GiB/week", 2**30, 604800, "1GiB/7day"),
    ],
)
def test_a_limit_is_read(measure, text, amount, period, spelled):
    (limit,) = policy(f"limits: {{{measure}: {text}}}").limits
    assert (limit, str(limit)) == (Limit(Measure(measure), amount, period), spelled)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "`limits` is empty"),
        ("requests:", "`requests` is empty"),
        ("request: 1/s", "use requests"),
        ("requests: 600", "needs a period"),
        ("requests: 0/s", "zero"),
        ("requests: 1.5/s", "whole number"),
        ("requests: 1/m", "minute or a month"),
        ("requests: 1/month", "period is not known"),
        ("requests: 1/0s", "whole seconds"),
        ("requests: unlimited", "cannot be switched off"),
        ("names: " + "9" * 20, "too large"),
        ("connections: 5/s", "no period"),
        ("upload: 100", "no known unit"),
        ("upload: 10M", "ambiguous"),
        ("upload: 1,500MB", "without commas"),
        ("upload: 0.1B", "zero"),
        ("upload: 9999PB", "too large"),
        *((f"bandwidth: {rate}", "bits") for rate in ("8Mbit/s", "8Mb/s", "8 mbps")),
        ("bandwidth: 1MB", "per second"),
    ],
)
def test_a_bad_limit(load_error, line, cause):
    assert cause in load_error(f"limits:\n  {line}")


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("allow: [{host: a.test, handling: tunnel, limits: {requests: 1/s}}]", "cannot be enforced"),
        ("allow: [{host: 192.0.2.1, limits: {dns: 1/s}}]", "never looked up"),
        ("allow: [{host: a.test, limits: {names: 5}}]", "under a wildcard"),
        ("allow: [{host: a.test, limits: {journal: 5MB}}]", "whole session"),
        ("allow: [{host: a.test, limits: {refusals: 5/s}}]", "whole session"),
        ("deny: [{host: a.test, limits: {upload: 5MB}}]", "not a key of a deny rule"),
    ],
)
def test_a_limit_that_would_do_nothing(load_error, rules, cause):
    assert cause in load_error(rules)


def test_an_include_brings_its_rules_limits_and_may_have_no_others(tmp_path):
    top, part = tmp_path / "top.yaml", tmp_path / "part.yaml"
    top.write_text("version: 1\ninclude: [part.yaml]")
    part.write_text("version: 1\nallow: [{host: '*.a.test', limits: {names: 5}}]")
    assert load_policy(top).rules[0].limits == (Limit(Measure.NAMES, 5),)
    part.write_text("version: 1\nlimits: {names: 5}")
    with pytest.raises(OutgateError, match=r"part.yaml:2: .*would be lost"):
        load_policy(top)


@pytest.mark.parametrize("form", ["limits: {%s}", "allow: [{host: a.test, limits: {%s}}]"])
def test_the_digest_covers_what_limits_mean(form):
    texts = ("", "dns: 1/s", "dns: 1/min", "dns: 1/s, upload: 1MiB", "upload: 1024KiB, dns: 1/sec")
    digests = [policy(form % text).digest for text in texts]
    assert len(set(digests)) == 4 and digests[-1] == digests[-2]
