"""The dashboard, the rules and the runbook, read as data."""

import json

import yaml

from tests.lab.seal import REPOSITORY

DIRECTORY = REPOSITORY / "dashboards"
DASHBOARD = json.loads((DIRECTORY / "grafana.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
ALERTS = [
    rule
    for group in yaml.safe_load((DIRECTORY / "alerts.yaml").read_text())["groups"]
    for rule in group["rules"]
]
RUNBOOK = (REPOSITORY / "docs/guides/monitoring.md").read_text()
DASHBOARD_QUERIES = [
    *(target["expr"] for panel in PANELS for target in panel["targets"]),
    *(annotation["expr"] for annotation in DASHBOARD["annotations"]["list"]),
]
