"""Retention through whole gateways, with a real sink that is down until the test opens it."""

import json
import re
import subprocess
import sys

import pytest

from outgate.config import load_config
from tests.lab.embedded import embedded_gateway
from tests.lab.proxy_client import reach
from tests.lab.waiting import wait_for

POLICY = "version: 1\nallow: [origin.test]\n"
SIZE = 256 << 10


@pytest.fixture
def start(lab, tmp_path):
    """The sink's file cannot be written while a directory has its name."""

    def start_one(journal, *, sink=True):
        (tmp_path / "feed").mkdir()
        sinks = "sinks:\n  - {name: siem, type: file, path: feed}\n" if sink else ""
        (path := tmp_path / "config.yaml").write_text(f"version: 1\njournal: {journal}\n{sinks}")
        return embedded_gateway(lab, POLICY, config=load_config(path))

    return start_one


def fetch(gate):
    return reach(gate, "GET", "origin.test:80")


def metric(gate, name):
    return float(re.search(rf"^outgate_journal_{name} (.*)$", gate.api("GET", "/metrics").text, re.M)[1])


def audit(gate, *words):
    command = [sys.executable, "-m", "outgate", "audit", *words, "--state-dir", gate.state_dir]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def assert_undamaged(gate):
    export, verify = audit(gate, "export"), audit(gate, "verify")
    assert (export.returncode, export.stderr) == (0, "")
    assert verify.returncode == 0, verify.stdout + verify.stderr


def test_a_full_journal_refuses_until_its_sink_catches_up(start, tmp_path):
    with start("{max_size: 256KiB}") as gate:
        cursor = gate.api("GET", "/v1/events?limit=1").json()["next"]
        refusal = next(reply for _ in range(1000) if (reply := fetch(gate)).status != 200)
        assert refusal.headers["x-outgate-reason"] == "audit_unavailable"
        ready = gate.api("GET", "/readyz")
        assert (ready.status_code, "the sink siem has not received" in ready.text) == (503, True)
        assert metric(gate, "size_bytes") < SIZE == metric(gate, "max_size_bytes")
        assert metric(gate, "pruned_segments_total") == metric(gate, "lost_events_total") == 0

        (tmp_path / "feed").rmdir()
        wait_for(lambda: gate.api("GET", "/readyz").status_code == 200, "the sink to catch up")
        assert fetch(gate).status == 200
        assert metric(gate, "pruned_segments_total") > 0
        assert gate.api("GET", f"/v1/events?after={cursor}").json()["events"][0]["seq"] > 2
        wait_for(lambda: '"resumed"' in (tmp_path / "feed").read_text(), "the event that counts the refusals")
    seqs = {json.loads(line)["seq"] for line in (tmp_path / "feed").read_text().splitlines()}
    assert seqs == set(range(1, max(seqs) + 1))
    assert_undamaged(gate)

    min(gate.state_dir.glob("audit/*.jsonl")).unlink()
    assert "are missing" in audit(gate, "export").stderr
    assert audit(gate, "verify").returncode == 1


def test_dropping_keeps_traffic_going_and_counts_the_loss(start):
    with start("{max_size: 256KiB, when_full: drop}") as gate:
        assert {fetch(gate).status for _ in range(400)} == {200}
        wait_for(lambda: metric(gate, 'dropped_events_total{sink="siem"}'), "a drop")
    first = gate.events()[0]["seq"]
    assert gate.inner.journal.space.dropped == {"siem": first - 1}
    assert gate.events(action="pruned")[-1]["dropped"]["siem"] > 0
    assert_undamaged(gate)


def test_old_events_leave_an_idle_gateway(start):
    with start("{max_age: 1s}", sink=False) as gate:
        assert fetch(gate).status == 200
        wait_for(lambda: '"request"' not in audit(gate, "export").stdout, "the request to age out")
    assert_undamaged(gate)
