import posixpath
import re
from urllib.parse import unquote, urljoin, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outgate.policy.globs import Glob
from tests.policy.asking import policy, request, seeded

ONLY_OK = policy("allow: [{host: a.test, paths: [/ok/**]}]")
NO_ADMIN = policy("allow: [a.test]\ndeny: [{host: a.test, paths: [/admin/**]}]")
UNREADABLE = "/ok/%" + "25" * 300 + "2e"


def allowing(*patterns):
    return policy(f"allow: [{{host: a.test, paths: {list(patterns)}}}]")


def denying(*patterns):
    return policy(f"allow: [a.test]\ndeny: [{{host: a.test, paths: {list(patterns)}}}]")


@pytest.mark.parametrize(
    "target",
    [
        *("/admin", "/ok/../admin", "/ok/%2e%2e/admin", "/ok/.%2E/admin", "/ok/%252e%252e/admin"),
        *("/ok/..%2fadmin", "/ok/..%252Fadmin", "/ok/%25%32%65%25%32%65/admin", "/ok/..\\admin"),
        *("/ok/..%5cadmin", "/ok/..;/admin", "/ok/..;x=1/admin", "/ok//../admin", "/ok/a%2fb/../../admin"),
        *("/ok/%c0%ae%c0%ae/admin", "/ok/%u002e%u002e/admin", "/ok/%ef%bc%8e%ef%bc%8e/admin"),
        *("/ok/..%20/admin", "/ok/.%09./admin", "/admin/../ok/x", "/admin/%2e%2e/ok/x"),
        *("//admin", "//ok/admin", "/admin;x", "/;/admin", "/./admin", "/%61dmin", "/admin%00.png"),
        *("/admin%3f/x", "/admin#/../ok/x", "/ADMIN", "/adm%c4%b1n", "/admin.", "/admin%20", "/admin?/ok/"),
        *(UNREADABLE, "/ok/" + "x" * 70_000, "ok/../admin", "/ok/\u0100"),
    ],
    ids=lambda target: ascii(target[:40]),
)
def test_a_path_that_could_be_admin_is_refused_by_both_kinds_of_rule(target):
    assert request(ONLY_OK, target).reason == "request_not_allowed"
    assert request(NO_ADMIN, target).reason == "denied_by_rule"


@pytest.mark.parametrize(
    "target",
    [
        *("/ok/", "/ok/a/b.tar.gz", "/ok/@scope%2fpkg", "/ok/a%20b", "/ok/a;v=1", "/ok/a//b", "/ok/a/../b"),
        *("/ok/.well-known/x", "/ok/a...b", "/ok/caf%C3%A9", "/ok/100%25", "/ok/x?next=/../admin"),
        *("/ok/admin", "/ok/https%3A%2F%2Fb.test%2Fa%2520b%3Fq%3D1%23top", "/ok/%zz"),
    ],
)
def test_honest_paths_pass(target):
    assert request(ONLY_OK, target).passes
    assert request(NO_ADMIN, target).passes


@pytest.mark.parametrize("target", ["/@scope%2fpkg", "/a/../b", UNREADABLE, "*"], ids=lambda t: t[:20])
def test_any_path_passes_where_paths_are_not_limited(target):
    assert request(allowing("/**"), target).passes
    assert request(policy("allow: [a.test]"), target).passes


@pytest.mark.parametrize(
    ("pattern", "target", "passes"),
    [
        ("/a/*", "/a/b", True),
        ("/a/*", "/a/b/c", False),
        ("/a/*", "/a/b%2fc", False),
        ("/a/**", "/a", False),
        ("/a/**", "/A/b", False),
        ("/a/**", "/%61/b", False),
        ("/a/**", "*", False),
        ("/a", "/a/", False),
        ("/a/**/b", "/a/b", True),
        ("/a/**/b", "/a/xb", False),
        ("**/*.json", "/x/y.json", True),
        ("/**.json", "/secret;.json", False),
        ("/**.json", "/secret%00.json", False),
        ("/@scope%2f*", "/%40scope%2Fpkg", True),
        ("/@scope%2f*", "/@other%2fpkg", False),
        ("/café/a b", "/caf%c3%a9/a%20b", True),
    ],
)
def test_allow_patterns(pattern, target, passes):
    assert request(allowing(pattern), target).passes == passes


@pytest.mark.parametrize(
    ("pattern", "target", "passes"),
    [
        ("/admin", "/admin/", False),
        ("/Admin/", "/aDMIN", False),
        ("/É", "/%c3%a9", False),
        ("/a[.]*", "/a.", False),
        ("/admin", "/administrator", True),
        ("/admin", "/admin/x", True),
    ],
)
def test_deny_patterns(pattern, target, passes):
    assert request(denying(pattern), target).passes == passes


def test_path_overrides_are_interpretations():
    for rules in (ONLY_OK, NO_ADMIN):
        assert request(rules, "/ok/a", path_overrides=("/ok/b?x",)).passes
        for override in ("/admin", "/ok/../admin", "http://a.test/admin", "admin"):
            assert not request(rules, "/ok/a", path_overrides=("/ok/b", override)).passes


def test_a_hostile_path_cannot_make_matching_backtrack():
    # A backtracking matcher would outlast the suite's time limit.
    rules = allowing("/" + "**a*a" * 12 + "*b")
    assert not request(rules, "/b" + "a" * 60_000).passes
    assert request(rules, "/" + "a" * 60_000 + "b").passes


def as_regex(pattern):
    meanings = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*"}
    return re.sub(r"(?<=/)\*\*/|\*\*|\*|\.", lambda token: meanings.get(token[0], r"\."), pattern)


patterns = (
    st.lists(st.sampled_from(["a", "b", "/", "*", "**", "/**/", "a.", "/a"]), max_size=6)
    .map(lambda parts: "/a" + "".join(parts))
    .filter(lambda pattern: "***" not in pattern)
)
short_paths = st.lists(st.text("ab/.", max_size=7).map("/a".__add__), min_size=10, max_size=10)


@seeded
@given(patterns, short_paths)
def test_globs_agree_with_regular_expressions(pattern, paths):
    glob, denied = Glob(pattern.encode()), denying(pattern.replace(".", "[.]"))
    for path in [*paths, pattern.replace("*", ""), pattern.replace("**", "x/y").replace("*", "z")]:
        expected = re.fullmatch(as_regex(pattern), path) is not None
        assert glob.matches(path.encode()) == expected
        assert not (expected and request(denied, path).passes)


ORIGINS = [
    lambda path: path,
    lambda path: posixpath.normpath(path),
    lambda path: posixpath.normpath(unquote(path)),
    lambda path: posixpath.normpath(unquote(unquote(path)).replace("\\", "/")),
    lambda path: posixpath.normpath(unquote(re.sub(";[^/]*", "", path))),
    lambda path: unquote(posixpath.normpath(path)),
    lambda path: urlsplit(urljoin("http://h/", re.sub("%2e", ".", path).replace("\\", "/"))).path,
]
segments = st.sampled_from(["ok", "admin", "x", "..", ".", "%2e%2e", "%252e.", "..;a", "", "%61dmin"])
separators = st.sampled_from(["/", "/", "/", "%2f", "%252f", "\\", "%5c"])


@seeded
@given(st.sampled_from(["/ok", "/x", "/"]), st.lists(st.tuples(separators, segments), max_size=5))
def test_no_model_origin_reads_a_passed_path_as_a_forbidden_one(start, rest):
    path = start + "".join(separator + segment for separator, segment in rest)
    served = [origin(path) + "/" for origin in ORIGINS]
    if request(ONLY_OK, path).passes:
        assert all(path.startswith("/ok/") for path in served)
    if request(NO_ADMIN, path).passes:
        assert not any(path.startswith("/admin/") for path in served)
