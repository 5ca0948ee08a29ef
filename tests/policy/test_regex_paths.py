"""A path that was written as a regular expression never lets through what its author meant to stop."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.base.errors import OutgateError
from outgate.policy.loader import parse_policy, parse_stored_policy
from outgate.policy.regex_paths import globs_for, reads_as_regex
from outgate.policy.snapshots import dump_policy, with_grants
from tests.policy.asking import request, seeded


def denying(*paths):
    return json.dumps({"version": 1, "allow": ["a.test"], "deny": [{"host": "a.test", "paths": paths}]})


@pytest.mark.parametrize(
    ("regex", "globs", "meant"),
    [
        ("/admin/.*", ["/admin/**"], "/admin/x"),
        ("/admin.*", ["/admin**"], "/admin/x"),
        ("/.*", ["/**"], "/x"),
        ("/**/admin/.*", ["/**/admin/**"], "/a/admin/x"),
        ("/.*/secret", ["/**/secret"], "/a/b/secret"),
        ("^/admin/.+$", ["/admin/**"], "/admin/x"),
        (r".*\.pem$", ["/**.pem"], "/a/b.pem"),
        ("/admin(/.*)?", ["/admin", "/admin/**"], "/admin"),
        ("/(admin|root)/x", ["/admin/x", "/root/x"], "/root/x"),
        ("/admin|/root", ["/admin", "/root"], "/root"),
        ("/users/[0-9]+/keys", ["/users/*/keys"], "/users/12/keys"),
        (r"/users/\d{1,3}/keys", ["/users/*/keys"], "/users/12/keys"),
        ("/repos/[^/]*/hooks", ["/repos/*/hooks"], "/repos/a/hooks"),
        ("/[Aa]dmin", ["/*dmin"], "/admin"),
    ],
)
def test_it_is_refused_with_globs_that_deny_what_was_meant(regex, globs, meant):
    with pytest.raises(OutgateError, match="regular expression") as refused:
        parse_policy(denying(regex), "p")
    assert f"write {', '.join(map(repr, globs))}, or " in str(refused.value)
    assert request(parse_policy(denying(*globs), "p"), meant).reason == "denied_by_rule"


@pytest.mark.parametrize(
    ("glob", "denied", "allowed"),
    [
        ("/admin/[.]*", "/admin/.git", "/admin/x"),
        ("/**/[.]*/**", "/a/.git/config", "/a/git/config"),
        ("/**/.*", "/a/.env", "/a/env"),
        ("/**/.env.*", "/a/.env.local", "/a/.envoy"),
        ("/.git/**", "/.git/config", "/git/config"),
        ("/files/*.*", "/files/a.b", "/files/a"),
        ("/Users(1)/c++/*", "/Users(1)/c++/x", "/Users1/c/x"),
        ("/pages/%5Bid%5D", "/pages/[id]", "/pages/i"),
    ],
)
def test_a_glob_is_not_taken_for_one(glob, denied, allowed):
    policy = parse_policy(denying(glob), "p")
    assert (request(policy, denied).verdict, request(policy, allowed).verdict) == ("deny", "allow")


def test_the_error_gives_the_spelling_for_dotfiles():
    with pytest.raises(OutgateError, match=re.escape("'/admin/[.]*' if you mean a dot, as for dotfiles")):
        parse_policy(denying("/admin/.*"), "p")


def allowing(**obligations):
    return json.dumps(
        {"version": 1, "allow": ["*.test", {"host": "a.test", "paths": ["/admin/.*"], **obligations}]}
    )


def test_a_rule_whose_obligations_it_would_skip_is_refused_too():
    with pytest.raises(OutgateError, match="regular expression"):
        parse_policy(allowing(approval="always"), "p")
    assert parse_policy(allowing(), "p")


def test_a_stored_session_opens_and_denies_what_was_meant():
    stored = parse_stored_policy(denying("/admin/.*"))
    for policy in (stored, with_grants(stored, ["b.test"]), parse_stored_policy(dump_policy(stored))):
        assert [request(policy, path).verdict for path in ("/admin/x", "/admin/.x", "/x")] == [
            "deny",
            "deny",
            "allow",
        ]


def test_a_stored_rule_binds_what_was_meant_and_grants_no_more():
    stored = parse_stored_policy(allowing(approval="always", secret="S"))
    assert request(stored, "/admin/x").asks and request(stored, "/admin/x").obligations.secret is None
    assert request(stored, "/x").verdict == "allow"


PARTS = ["a", "b", "/", ".*", "[ab]", "[^/]+", "[^a]*", "(a|b/)", "(a|b)+", "(/a)*", "(a(b|/b))", "|/a"]


@seeded
@given(st.lists(st.sampled_from(PARTS), min_size=1, max_size=6), st.data())
def test_a_stored_deny_rule_covers_all_that_the_expression_matches(parts, data):
    regex = "/x" + "".join(parts)
    if reads_as_regex(regex):
        path = data.draw(st.from_regex(regex, fullmatch=True, alphabet="abx/"))
        assert not request(parse_stored_policy(denying(regex)), path).passes


@pytest.mark.parametrize("regex", ["/" + "(a|b)" * 40, "/" + "(" * 9000 + "a|b" + ")" * 9000])
def test_an_intricate_expression_stands_for_every_path(regex):
    assert globs_for(regex) == ("/**",)
