import re
import shlex
import subprocess
from itertools import combinations

import pytest
import typer
import yaml

from outgate.audit.events import Kind
from outgate.cli.main import application
from outgate.policy.model import Reason, Verdict
from tests.dashboards.files import ALERTS, DASHBOARD, DASHBOARD_QUERIES, DIRECTORY, PANELS, RUNBOOK

NAMES = [rule["alert"] for rule in ALERTS]


@pytest.mark.needs("promtool")
@pytest.mark.timeout(300)
@pytest.mark.parametrize("words", ["check rules --lint-fatal alerts.yaml", "test rules alerts.test.yaml"])
def test_promtool_passes(words):
    done = subprocess.run(["promtool", *words.split()], cwd=DIRECTORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_is_tested_both_firing_and_quiet():
    cases = yaml.safe_load((DIRECTORY / "alerts.test.yaml").read_text())["tests"]
    quiet = {one["alertname"] for case in cases for one in case["alert_rule_test"] if not one["exp_alerts"]}
    firing = {
        re.search(r'alertname="(\w+)", alertstate="firing"', one["expr"])[1]
        for case in cases
        for one in case["promql_expr_test"]
        if one["exp_samples"]
    }
    assert quiet == firing == set(NAMES)


def test_each_alert_links_to_a_whole_runbook_entry():
    entries = dict(re.findall(r"(?ms)^### (\w+)\n(.*?)(?=^#|\Z)", RUNBOOK))
    assert list(entries) == NAMES
    for rule in ALERTS:
        assert rule["annotations"]["runbook_url"] == f"docs/guides/monitoring.md#{rule['alert'].lower()}"
        assert re.findall(r"\*\*(\w+)\.\*\*", entries[rule["alert"]]) == ["Means", "Look", "Do"]
        assert f"({rule['labels']['severity']})" in entries[rule["alert"]]


def test_the_commands_in_the_runbook_and_on_the_dashboard_exist():
    root = typer.main.get_command(application())
    lines = re.findall(r"`outgate ([^`]+)`", " ".join([RUNBOOK, *(one["description"] for one in PANELS)]))
    assert len(lines) > len(ALERTS)
    for line in lines:
        command, words = root, shlex.split(line)
        while hasattr(command, "get_command"):
            command = command.get_command(typer.Context(command), words.pop(0))
            assert command is not None, line
        _, extra, _ = command.make_parser(typer.Context(command)).parse_args(list(words))
        assert not extra, line
        for option, choices in (("--kind", Kind), ("--reason", Reason), ("--verdict", Verdict)):
            if option in words:
                assert set(words[words.index(option) + 1].split(",")) <= set(choices), line


def test_the_dashboard_follows_its_variables():
    assert [one["name"] for one in DASHBOARD["templating"]["list"]] == ["datasource", "job", "instance"]
    for part in (*PANELS, *(target for panel in PANELS for target in panel["targets"])):
        assert part["datasource"]["uid"] == "${datasource}"
    for query in DASHBOARD_QUERIES:
        selectors = re.findall(r"\b(?:outgate_\w+|process_\w+|ALERTS|up(?!\"))\b(\{[^}]*\})?", query)
        assert selectors and all(one.startswith('{job=~"$job", instance=~"$instance"') for one in selectors)


def test_panels_have_units_and_places_of_their_own():
    def cells(panel):
        x, y, w, h = (panel["gridPos"][key] for key in "xywh")
        assert x + w <= 24
        return {(column, line) for column in range(x, x + w) for line in range(y, y + h)}

    assert all(panel["fieldConfig"]["defaults"]["unit"] and panel["description"] for panel in PANELS)
    for one, other in combinations(DASHBOARD["panels"], 2):
        assert one["id"] != other["id"] and not cells(one) & cells(other), (one["title"], other["title"])
