"""`policy init`, `policy test` and `policy presets`."""

import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from outgate.base.errors import OutgateError
from outgate.cli.main import application

EXAMPLES = sorted(Path(__file__).parents[2].glob("policies/*.yaml"))


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def policy(*arguments):
    return CliRunner().invoke(
        application(["policy"]), ["policy", *map(str, arguments)], catch_exceptions=False
    )


def run_tests(text, *flags):
    Path("p.yaml").write_text(f"version: 1\n{text}")
    return policy("test", "p.yaml", *flags)


def test_the_examples_pass():
    assert len(EXAMPLES) == 3
    result = policy("test", "--strict", *EXAMPLES)
    assert result.exit_code == 0, result.output


def test_init_starts_a_policy_that_passes_and_never_overwrites():
    assert policy("init", "--for", "github, OpenAI").exit_code == 0
    written = Path("policy.yaml").read_text()
    assert "- github-read" in written and "- openai" in written
    assert policy("test", "policy.yaml").exit_code == 0
    Path("link.yaml").symlink_to("absent.yaml")
    for name in ("policy.yaml", "link.yaml"):
        with pytest.raises(OutgateError, match="already exists"):
            policy("init", name)
    assert Path("policy.yaml").read_text() == written
    with pytest.raises(OutgateError, match="use cargo"):
        policy("init", "-", "--for", "crago")


def test_the_suggestions_of_init_work():
    Path("p.yaml").write_text(policy("init", "-").stdout.replace("# - ", "- "))
    assert json.loads(policy("test", "p.yaml", "--json").stdout)["passed"] > 10


def test_a_failure_in_an_include_is_named():
    Path("base.yaml").write_text("version: 1\ntests:\n- {url: a.example, expect: deny}\n")
    result = run_tests("include: [base.yaml]\nallow: [a.example]")
    assert result.exit_code == 1
    assert "base.yaml:3: failed: GET https://a.example/\n  expected deny, got allow" in result.stdout


@pytest.mark.parametrize(("reason", "failed"), [("host_not_allowed", 0), ("denied_by_rule", 1)])
def test_a_dry_run_policy_is_tested_as_enforced_and_reasons_count(reason, failed):
    result = run_tests(
        f"mode: dry-run\ntests: [{{url: a.example, expect: deny, reason: {reason}}}]", "--json"
    )
    assert result.exit_code == json.loads(result.stdout)["failed"] == failed


def test_no_tests_is_no_success():
    result = run_tests("allow: [a.example]", "--json")
    assert (result.exit_code, json.loads(result.stdout)["ok"]) == (1, False)
    assert "has no tests" in result.stderr


def test_overriding_a_preset_is_reported_and_fails_only_if_strict():
    text = "include: [github-read]\nallow: [github.com]"
    result = run_tests(text)
    assert result.exit_code == 0
    assert "p.yaml:2 (preset github-read): overridden: POST" in result.stdout
    assert run_tests(text, "--strict").exit_code == 1


def test_a_registry_that_the_guard_refuses_fails():
    assert run_tests("include: [{preset: npm, hosts: [10.0.0.5]}]").exit_code == 1
    assert run_tests("include: [{preset: npm, hosts: [10.0.0.5], private: [10.0.0.5]}]").exit_code == 0


def test_presets_are_listed_and_shown():
    listed = {each["name"]: each for each in json.loads(policy("presets", "--json").stdout)}
    assert listed["openai"]["hosts"] == ["api.openai.com"] and listed["npm"]["registry"]
    assert listed["npm"]["summary"] in policy("presets").stdout
    assert "advisories/bulk" in policy("presets", "npm").stdout
    assert json.loads(policy("presets", "maven", "--json").stdout)["allow"][0]["methods"] == ["GET", "HEAD"]
    with pytest.raises(OutgateError, match="use pypi"):
        policy("presets", "pip")
