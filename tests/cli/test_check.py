import json
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from outgate.cli.main import application

POLICY = """version: 1
allow:
  - api.example.com
  - {host: git.example.com, methods: [GET], paths: [/acme/**]}
  - {host: pinned.example.com, handling: tunnel}
  - {host: db.example.com, ports: 5432, handling: raw, private: 10.20.0.0/16}
  - localhost
deny:
  - {host: api.example.com, paths: /admin/**}
  - 11.0.0.0/8
"""


@pytest.fixture
def policy_file(tmp_path):
    path = tmp_path / "policy.yaml"
    path.write_text(POLICY)
    return path


@pytest.fixture
def check(policy_file, monkeypatch):
    def no_network(*_, **__):
        raise AssertionError("check must work offline")

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(socket.socket, "__init__", no_network)
            patch.setattr(socket, "getaddrinfo", no_network)
            command = ["check", "--policy", str(policy_file), *arguments]
            return CliRunner().invoke(application(), command, catch_exceptions=False)

    return run


@pytest.mark.parametrize(
    ("arguments", "verdict", "reason"),
    [
        ("https://API.example.com./v1?q=é#top", "allow", "allowed"),
        ("api.example.com", "allow", "allowed"),
        ("api.example.com/admin", "deny", "denied_by_rule"),
        ("http://api.example.com/v1/../admin", "deny", "denied_by_rule"),
        ("https://api.example.com:8443", "deny", "port_not_allowed"),
        ("https://other.example.com", "deny", "host_not_allowed"),
        ("https://other.example.com --dry-run", "would_deny", "host_not_allowed"),
        ("https://other.example.com --dry-run --address 10.0.0.1", "deny", "private_address"),
        ("https://git.example.com/acme/x --method get", "allow", "allowed"),
        ("https://git.example.com/acme/x --method DELETE", "deny", "request_not_allowed"),
        ("wss://git.example.com/acme/x", "deny", "request_not_allowed"),
        ("git.example.com:443", "allow", "allowed"),
        ("https://pinned.example.com/any --method PUT", "allow", "allowed"),
        ("db.example.com:5432 --address 10.20.0.9", "allow", "allowed"),
        ("db.example.com:5432 --address 10.21.0.9", "deny", "private_address"),
        ("https://api.example.com --address 11.1.1.1", "deny", "denied_by_rule"),
        ("https://api.example.com --address 203.0.113.7", "deny", "private_address"),
        ("https://api.example.com --address 203.0.113.7 --assume-public 203.0.113.0/24", "allow", "allowed"),
        ("https://api.example.com --address 169.254.169.254", "deny", "metadata_address"),
        ("http://[::ffff:169.254.169.254]/ --dry-run", "deny", "metadata_address"),
        ("http://localhost/", "deny", "private_address"),
        ("http://2130706433/ --dry-run", "deny", "invalid_host"),
        ("https://evil.test\\@api.example.com/", "deny", "invalid_host"),
        ("https://api.exam\nple.com/", "deny", "invalid_host"),
        ("https://[api.example.com]/", "deny", "invalid_host"),
    ],
)
def test_decisions(check, arguments, verdict, reason):
    result = check(*arguments.split(" "), "--json", "--explain")
    data = json.loads(result.stdout)
    assert (data["verdict"], data["reason"], result.exit_code) == (verdict, reason, int(verdict == "deny"))


def test_explain_lists_each_rule_with_its_line(check, policy_file):
    lines = check("https://api.example.com/v1", "--address", "11.0.0.1", "--explain").stdout.splitlines()
    assert lines[0].startswith("deny (denied_by_rule): ")
    assert lines[-3:] == [
        f"  {policy_file}:9  deny api.example.com /admin/**: covers other methods or paths",
        f"  {policy_file}:10  deny 11.0.0.0/8: matches the address",
        f"  {policy_file}:3  allow api.example.com: matches",
    ]


def test_json_names_the_rule_and_the_handling(check):
    data = json.loads(check("db.example.com:5432", "--json").stdout)
    assert (data["rule"], data["handling"], data["port"]) == ("db.example.com:5432", "raw", 5432)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["a.test", "--policy", "missing.yaml"], "Cannot read missing.yaml"),
        (["ftp://a.test"], "host:port"),
        (["a.test", "--address", "b.test"], "not an IP address"),
        (["http://11.0.0.1", "--address", "11.0.0.2"], "already has an address"),
        (["a.test", "--method", "G T"], "not a request method"),
        (["a.test", "--assume-public", "127.0.0.0/8"], "never public"),
    ],
)
def test_bad_usage_is_one_line_and_exit_2(policy_file, arguments, words):
    policy = [] if "--policy" in arguments else ["--policy", str(policy_file)]
    command = [sys.executable, "-m", "outgate", "check", *policy, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, cwd=policy_file.parent)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert words in result.stderr


def test_an_ask_exits_3_with_its_terms_and_obligations(check, policy_file):
    policy_file.write_text("""version: 1
approval: {threshold: 4, timeout: 2m}
allow:
  - {host: a.test, secret: TOKEN, reversible: false, tools: [read, {name: rm, approval: always}], push: []}
  - b.test
""")
    asked = check("https://a.test/", "--method", "POST", "--explain")
    assert asked.exit_code == 3
    for words in ("ask (approval_required)", "score     6", "2 different approvers within 120s", "rm (asks)"):
        assert words in asked.stdout
    data = json.loads(check("https://a.test/", "--method", "POST", "--json").stdout)
    assert (data["verdict"], data["score"], data["duties"]["secret"]) == ("ask", 6, "TOKEN")
    assert data["duties"]["approval"] == {"causes": ["score"], "approvers": 2, "timeout": 120}
    assert check("https://a.test/").exit_code == 0
    assert check("https://a.test/", "--method", "POST", "--address", "10.0.0.1").exit_code == 1
    plain = json.loads(check("https://b.test/", "--method", "DELETE", "--json").stdout)
    assert (plain["verdict"], plain["score"], plain["duties"]) == ("allow", 3, None)


def test_it_shows_the_model_api_the_forwarded_headers_and_the_leak_settings(check, policy_file):
    rule = "{host: a.test, secret: S, api: openai, provider_tools: web_search, forward_headers: X-Host}"
    policy_file.write_text(f"version: 1\nleaks: {{patterns: block}}\nallow: [{rule}]")
    assert {
        "  own credentials are refused",
        "  api       openai; the provider's tools: web_search",
        "  forwards  x-host",
        "  leaks     known: block, patterns: block",
    } <= set(check("https://a.test/", "--explain").stdout.splitlines())
    data = json.loads(check("https://a.test/", "--json").stdout)
    assert data["duties"]["apis"] == [{"api": "openai", "provider_tools": ["web_search"]}]
    assert (data["duties"]["forward_headers"], data["leaks"]["patterns"]) == (["x-host"], "block")
