import json

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from outgate.base.errors import OutgateError
from outgate.policy.loader import load_policy, parse_policy
from outgate.policy.snapshots import Changes, compare, dump_policy, with_grants
from tests.policy.asking import connect, policy, request, seeded

HOSTS = [
    "a.test",
    "*.a.test",
    "*",
    "bücher.test",
    "yes",
    "null",
    "10.0.0.0/8",
    "2001:db8::1",
    "2001:db8::/32",
]
texts = st.text("a/*\"'#:%&[, \xa0é\u202f\ufeff\uffff\U0001f600", max_size=6)
paths = st.lists(
    st.text("a/*\"':%&[ \xa0é\u2028\ufeff\U0001f600", max_size=6).map("/x".__add__), min_size=1, max_size=2
)
limits = st.fixed_dictionaries(
    {},
    optional={
        "upload": st.integers(1, 2**50).map("{}B/90s".format),
        "connections": st.integers(1, 999),
        "bandwidth": st.just("1.5MB/s"),
    },
)
hosts = {"host": st.sampled_from(HOSTS)}
ports = {"ports": st.sampled_from([[22], [80, 443], ["1-65535"], [1, "8000-8100"]])}
requests = {"methods": st.sampled_from([["get"], ["PUT", "PROPFIND"]]), "paths": paths}
grants = {"private": st.just(["10.0.0.0/8", "::1"]), "limits": limits}
inspected = ports | requests | grants | {"websocket": st.booleans()}
allowing = st.one_of(
    st.fixed_dictionaries(hosts | {"handling": st.just("inspect")}, optional=inspected),
    st.fixed_dictionaries(hosts, optional=ports | grants | {"dns_types": st.just(["txt", "TYPE65280"])}),
)
documents = st.fixed_dictionaries(
    {
        "version": st.just(1),
        "name": texts,
        "mode": st.sampled_from(["enforce", "dry-run"]),
        "handling": st.sampled_from(["inspect", "tunnel", "raw"]),
        "allow": st.lists(allowing, max_size=3),
        "deny": st.lists(st.fixed_dictionaries(hosts, optional=ports | requests), max_size=2),
        "limits": limits,
    }
)


@seeded
@given(documents)
def test_a_dump_compiles_to_the_same_policy(document):
    try:
        first = parse_policy(json.dumps(document).replace("\\ud83d\\ude00", "\U0001f600"), "p")
    except OutgateError:
        reject()
    dump = dump_policy(first)
    second = parse_policy(dump.encode(), "snapshot")
    assert (second.digest, second.name, second.limits) == (first.digest, first.name, first.limits)
    assert dump_policy(second) == dump
    assert json.loads(dump)["name"] == first.name


@pytest.mark.parametrize("stem", ["x" * 200, "a\nb", " ", "\udcff"])
def test_any_file_name_survives_a_dump(tmp_path, stem):
    (path := tmp_path / f"{stem}.yaml").write_text("version: 1")
    first = load_policy(path)
    assert parse_policy(dump_policy(first).encode(), "snapshot").name == first.name


def test_rules_that_differ_only_past_their_label_are_both_kept():
    long = "/" + "x" * 200
    rules = policy(
        f"allow: [a.test]\ndeny: [{{host: a.test, paths: {long}1}}, {{host: a.test, paths: {long}2}}]"
    )
    for version in (rules, parse_policy(dump_policy(rules), "snapshot")):
        assert [request(version, f"{long}{n}").passes for n in (1, 2, 3)] == [False, False, True]


def test_grants_keep_limits_and_denials():
    before = policy("deny: [b.test]\nlimits: {upload: 1MB}")
    after = with_grants(before, ["a.test:22", "b.test"])
    assert after.limits == before.limits != ()
    assert connect(after, "a.test", 22).passes and not connect(after, "b.test").passes
    with pytest.raises(OutgateError):
        with_grants(before, ["a b"])


def test_a_comparison_names_each_change():
    old = policy("allow: [a.test, b.test]\nlimits: {dns: 1/s, upload: 1MB, names: 5}")
    new = policy(
        "mode: dry-run\nallow: [a.test, {host: b.test, limits: {dns: 2/s}}]\n"
        "limits: {upload: 2MB, names: 5, connections: 3}"
    )
    assert compare(old, old) == Changes((), (), ())
    assert compare(old, new) == Changes(
        ('allow {"host": "b.test", "limits": {"dns": "2/s"}}',),
        ("allow b.test",),
        (
            "mode: enforce -> dry-run",
            "limits.dns: 1/s -> unset",
            "limits.upload: 1MB -> 2MB",
            "limits.connections: unset -> 3",
        ),
    )
