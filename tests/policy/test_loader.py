import codecs
import json
import os

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from outgate.base.errors import OutgateError
from outgate.base.yaml import MAX_BYTES
from outgate.policy.loader import MAX_FILES, MAX_INCLUDE_DEPTH, load_policy, parse_policy
from tests.policy.asking import connect, policy, request, seeded

CLEAN = """version: 1
mode: enforce
allow:
  - bücher.example
  - host: a.test
    ports: [443]
    methods: [GET]
    paths: [/v1/**]
deny:
  - b.test
"""
SAVED = {
    "bom": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16-be": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16-unmarked": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "upper": CLEAN.upper().replace("/V1", "/v1"),
    "lower": CLEAN.lower(),
    "spaces": CLEAN.replace("\n", " \t\n\t\n").replace("a.test", '" a.test "'),
    "single values": CLEAN.replace("[", "").replace("]", "").replace("\n  - b.test", " b.test"),
    "urls": CLEAN.replace("bücher.example", "https://xn--bcher-kva.example/").replace("b.t", "http://b.t"),
    "markers": f"# note\n---\n{CLEAN}---\n",
    "json": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "repeated rule": CLEAN + "  - B.test.\n",
    "merge": CLEAN.replace("ports: [443]", "<<: {ports: 443, methods: PUT}"),
    "named": CLEAN + "name: Mosa 👩\u200d🔧\n",
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_means_the_same(content):
    assert parse_policy(content, "p").digest == parse_policy(CLEAN, "p").digest


def test_the_digest_follows_every_key():
    keys = ["", "ports: 1", "methods: GET", "paths: /a", "handling: raw", "private: 10.0.0.1"]
    keys += ["websocket: no", "dns_types: MX"]
    texts = [f"allow: [{{host: a.test, {key}}}]" for key in keys]
    texts += ["", "mode: dry-run", "handling: raw", "deny: [{host: a.test, ports: [80, 443]}]"]
    assert len({policy(text).digest for text in texts}) == len(texts)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("alow: []", 2, "use allow"),
        ("deny: [a.test]\nDeny: []", 3, "already set on line 2"),
        ("limit: {requests: 1/s}", 2, "'limit' is not a key"),
        ("unlisted: allow", 2, "deny, ask"),
        ("mode: dryrun", 2, "use dry-run"),
        ("mode: off", 2, "enforce, dry-run"),
        ("mode:", 2, "is empty"),
        ("allow:\n  - *.example.com", 3, 'add quotes: "*.example.com"'),
        ("allow: [a.test, *.example.com]", 2, 'add quotes: "*.example.com"'),
        ("allow:\n  - *", 3, 'add quotes: "*"'),
        ("allow:\n  - *example", 3, "add quotes"),
        ("allow:\n  - [::1]:443", 3, 'add quotes: "[::1]:443"'),
        ("allow:\n  - a.test: 443", 3, "without a space"),
        ("allow:\n  - “*.a.test”", 3, "curly"),
        ("allow:\n\t- a.test", 3, "tab"),
        ("allow:\n\u00a0\u00a0- a.test", 3, "no-break"),
        ("mode:\u00a0enforce", 2, "no-break"),
        ("mode:enforce\nallow: []", 2, "space after its colon"),
        ("allow:\n  -a.test", 2, "space after its hyphen"),
        ("allow:\n  a.test\n  b.test", 2, "own line"),
        ("allow:\n  - a.test\n  -", 4, "is empty"),
        ("allow:\n  - 'a.test\n  - b.test", 3, "not valid YAML"),
        ("allow:\n  - host: a.test\n  - methods: GET", 4, "no `host`"),
        ("allow:\n  - host: a.test\n    method: GET", 4, "use methods"),
        ("allow:\n  - !a.test", 3, "tag"),
        ("allow: !!python/object/apply:os.getpid []", 2, "tag"),
        ("allow: []\n---\ndeny: [a.test]", 4, "second document"),
        ("# note\u2028allow: [a.test]", 2, "U+2028"),
        ("allow: [a.test\0]", 2, "U+0000"),
        ("allow: &a [*a]", 2, "alias"),
        ("allow: " + "[" * 40 + "]" * 40, 2, "nested more than 32"),
        ("allow: " + "[" * 100_000, 2, "nest"),
        ("// note\nallow: []", 2, "starts with #"),
        ("deny: all", 2, "not a host"),
        ("allow: no", 2, "not a host"),
        ("deny: [{host: a.test, private: 10.0.0.1}]", 2, "not a key of a deny rule"),
        ("include: [gitlab-read]", 2, "no built-in preset 'gitlab-read'"),
        ("include: [{preset: gem, hosts: [a.test]}]", 2, "no built-in preset 'gem'"),
        ("include: [other.yaml]", 2, "itself a file"),
        ("tests: [{url: 'https://a.test'}]", 2, "no `expect`"),
        ("tests: [{url: 'https://a.test', expect: wait}]", 2, "allow, deny, ask"),
        ("tests: [{url: 'ftp://a.test', expect: deny}]", 2, "ftp://"),
        ("tests: [{url: a.test, expect: allow, reason: invalid_host}]", 2, "change one"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_file_gets_its_line_and_cause(load_error, text, line, words):
    message = load_error(text)
    assert message.startswith(f"p.yaml:{line}: ") and words in message


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        *(
            (f"{key}: {none}", "is empty")
            for key in ("ports", "methods", "paths")
            for none in ("[]", "", "''")
        ),
        *((f"ports: {port}", "1 to 65535") for port in ("0", "65536", "443.0", "1:30", "0x50", "no", "4_43")),
        ("ports: 010", "leading zero"),
        ("ports: 90-80", "80-90"),
        ("methods: DELTE", "write DELETE"),
        ("methods: ANY", "leave `methods` out"),
        ("methods: GET POST", "[GET, HEAD]"),
        ("methods: CONNECT", "govern CONNECT"),
        ("paths: admin", "starts with a slash"),
        ("paths: '/a, /b'", "several paths"),
        ("paths: '/a?b=1'", "queries"),
        ("paths: '/users/{id}'", "only wildcards"),
        ("paths: /a/%2e%2e/b", "dot segments"),
        ("paths: /a%2a", "encoded *"),
        ("private: true", "10.20.0.0/16"),
        ("private: 10.0.0.1/8", "write 10.0.0.0/8"),
        ("private: 169.254.0.0/16", "link-local"),
        ("private: 100.100.100.200", "metadata"),
        ("websocket: maybe", "true or false"),
        ("dns_types: ANY", "not a record type"),
        ("dns_types: TYPE252", "not a record type"),
        ("handling: tunnel, methods: GET", "cannot be enforced"),
        ("handling: raw, paths: /a", "cannot be enforced"),
        ("handling: tunnel, websocket: false", "cannot be enforced"),
    ],
)
def test_bad_rule_keys(load_error, keys, words):
    assert words in load_error(f"allow: [{{host: a.test, {keys} }}]")


@pytest.mark.parametrize(
    ("host", "words"),
    [
        ("https://a.test/v1", "under `paths`"),
        ("a.test/v1", "under `paths`"),
        ("ssh://a.test", "host:port"),
        ("https://user@a.test", "'@'"),
        (".a.test", "starts with a dot"),
        ("api-*.a.test", "whole leading labels"),
        ("10.0.*.*", "CIDR"),
        ("*.10.0.0.1", "no wildcard"),
        ("[a.test]", "brackets"),
        ("0x7f.1", "ends in a number"),
        ("1:30", "ends in a number"),
        ("64:ff9b::/96", "IPv4 range"),
    ],
)
def test_bad_hosts(load_error, host, words):
    assert words in load_error(f"deny: ['{host}']")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"allow: []", "version: 1"),
        (b"version: 2", "version: 1"),
        (b"a.test\nb.test", "key: value"),
        (CLEAN.encode("cp1252"), "p:4: this is not valid UTF-8"),
        (b"#" * (MAX_BYTES + 1), "32 MiB"),
    ],
    ids=lambda value: ascii(value[:12]),
)
def test_files_that_are_no_policy(content, words):
    with pytest.raises(OutgateError, match=words):
        parse_policy(content, "p")


def test_aliases_work_within_a_bound(load_error):
    rules = policy("allow: [{host: b.test, methods: &read [GET]}, {host: a.test, methods: *read}]")
    assert request(rules).passes and not request(rules, method="PUT").passes
    levels = "".join(f"- &a{n + 1} [{', '.join([f'*a{n}'] * 10)}]\n" for n in range(9))
    assert "aliases expand" in load_error(f"allow:\n- &a0 a.test\n{levels}")


def test_uncommon_methods_are_not_taken_for_misspellings():
    methods = ["PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "REPORT", "PURGE", "QUERY", "MERGE"]
    assert policy(f"allow: [{{host: a.test, methods: {methods}}}]").rules[0].methods == set(methods)


def test_a_tie_on_handling_is_an_error(load_error):
    message = load_error("allow:\n- a.test\n- {host: a.test, ports: 400-500, handling: raw}")
    assert "p.yaml:3" in message and "p.yaml:4" in message
    assert connect(policy("allow: [a.test, {host: a.test, ports: 22, handling: raw}]"), "a.test", 22).passes


@pytest.mark.parametrize(
    ("tunnelled", "denied"),
    [
        ("a.test", "a.test"),
        ("*.a.test", "x.a.test"),
        ("x.a.test", "*.a.test"),
        ("*", "*.a.test"),
        ("11.0.0.1", "*"),
        ("11.0.0.0/8", "11.1.0.0/16"),
        ("11.1.0.0/16", "11.0.0.0/8"),
    ],
)
def test_a_deny_rule_that_a_tunnel_would_bypass_is_an_error(load_error, tunnelled, denied):
    text = f"allow: [{{host: '{tunnelled}', handling: tunnel}}]\ndeny: [{{host: '{denied}', paths: /x"
    assert "cannot be enforced" in load_error(text + "}]")
    assert len(policy(text + ", ports: 8080}]").rules) == 2


def test_an_inspected_host_inside_a_tunnelled_wildcard_can_have_a_deny_rule(load_error):
    text = "deny: [{host: a.test, paths: /x}]\nallow: [{host: '*.test', handling: tunnel}, "
    assert not request(policy(text + "a.test]"), "/x").passes
    assert "cannot be enforced" in load_error(text + "'a.test:443']")


def write(path, text=""):
    path.parent.mkdir(exist_ok=True)
    path.write_text("version: 1\n" + text)
    return path


def test_includes_bring_only_rules_and_tests(tmp_path):
    root = write(tmp_path / "root.yaml", "include: [sub/a.yaml, b.yaml]\nallow: [root.test]")
    a = write(
        tmp_path / "sub/a.yaml", "name: a\nmode: dry-run\nhandling: raw\ninclude: ../b.yaml\nallow: a.test"
    )
    b = write(tmp_path / "b.yaml", "allow: b.test\ntests: [{url: b.test/x, method: put, expect: allow}]")
    rules = load_policy(root)
    assert (rules.name, rules.mode) == ("root", "enforce")
    assert [file.resolve() for file in rules.files] == [root, a, b]
    handlings = [connect(rules, host).handling for host in ("root.test", "a.test", "b.test")]
    assert handlings == ["inspect", "raw", "inspect"]
    assert [(test.probe.method, test.probe.target, test.expect) for test in rules.tests] == [
        ("PUT", "/x", "allow")
    ]
    write(b, "allow: c.test")
    assert load_policy(root).digest != rules.digest


def test_bad_includes(tmp_path):
    os.mkfifo(tmp_path / "pipe.yaml")
    (tmp_path / "link.yaml").symlink_to("root.yaml")
    write(tmp_path / "typo.yaml", "\ndenny: []")
    for n in range(MAX_FILES):
        write(tmp_path / f"leaf{n}.yaml")
    for n in range(MAX_INCLUDE_DEPTH + 1):
        write(tmp_path / f"{n}.yaml", f"include: {n - 1}.yaml" if n else "")
    assert load_policy(tmp_path / f"{MAX_INCLUDE_DEPTH}.yaml").rules == ()
    for included, words in [
        ("missing.yaml", "root.yaml:2: there is no file"),
        ("pipe.yaml", "there is no file"),
        ("link.yaml", "cycle"),
        ("typo.yaml", "typo.yaml:3: 'denny'"),
        (f"{MAX_INCLUDE_DEPTH}.yaml", "nested more than 8"),
        ([f"leaf{n}.yaml" for n in range(MAX_FILES)], "more than 256 files"),
    ]:
        with pytest.raises(OutgateError, match=words):
            load_policy(write(tmp_path / "root.yaml", f"include: {included}"))


DAMAGE = [*"*&!:-[]{}'\"#?|>%\t\n ,/\\\0é", "<<: ", "---\n", "? ", "\\ud800", "~", "\n  - ", "\n%"]


@seeded
@given(
    st.lists(st.tuples(st.integers(0, len(CLEAN)), st.integers(0, 9), st.sampled_from(DAMAGE)), max_size=4)
)
def test_a_damaged_file_loads_or_gets_one_located_line(edits):
    text = CLEAN
    for at, removed, inserted in edits:
        text = text[:at] + inserted + text[at + removed :]
    try:
        parse_policy(text, "p")
    except OutgateError as error:
        assert str(error).split(":")[1].isdigit() and str(error).isprintable()
