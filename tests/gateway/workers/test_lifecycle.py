"""Workers start, die, reload and stop."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from outgate.base.gateway_registry import running_gateways
from outgate.base.state_dir import StateDir
from tests.gateway.workers.processes import metric, new_session, only, pids, replace, status
from tests.lab.gateway import OUTGATE
from tests.lab.proxy_client import head, read_reply
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE, wait_for

POLICY = "version: 1\nallow: [origin.test]\n"


def configured(directory, text):
    (directory / "config.yaml").write_text(f"version: 1\n{text}\n")
    return "--workers", "2", "--config", directory / "config.yaml"


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_replacement_has_the_policy_in_force_and_the_counters_go_on(gateway):
    gate = gateway(POLICY, "--workers", "2")
    assert [status(gate, index) for index in (0, 1)] == [200, 200]
    gate.policy_path.write_text("version: 1\nallow: [dual.test]\n")
    wait_for(lambda: metric(gate, "outgate_policy_reloads_total", result="reloaded") == 2, "both to reload")
    gate.policy_path.write_text("version: 1\nallow: [")
    for index in (1, 0):
        replace(gate, index)
        assert [status(gate, index, host=host) for host in ("origin.test", "dual.test")] == [403, 200]
        allowed = 4 - index
        wait_for(
            lambda allowed=allowed: (
                metric(gate, "outgate_decisions_total", kind="request", verdict="allow") == allowed
            ),
            "the dead worker's requests and its replacement's",
        )
    assert (metric(gate, "outgate_worker_deaths_total"), metric(gate, "outgate_workers")) == (2, 2)

    workers = list(map(psutil.Process, pids(gate)))
    gate.kill()
    wait_for(lambda: all(map(gone, workers)), "the workers to end with their parent")
    wait_for(lambda: not running_gateways(StateDir(gate.state_dir)), "it to leave the register")


def test_signals_reach_all_and_one_exporter_delivers_each_event_once(gateway, origin, tmp_path):
    config = "sinks: [{type: file, path: feed.jsonl}]\njournal: {max_size: 1GiB}"
    gate = gateway(POLICY, *configured(tmp_path, config), "--drain", "120")
    gate.policy_path.write_text("version: 1\nallow: [")
    wait_for(lambda: len({one["stream"] for one in gate.events(action="rejected")}) == 2, "both to read it")
    earlier = {one["id"] for one in gate.events(action="rejected")}
    gate.process.send_signal(signal.SIGHUP)
    wait_for(
        lambda: (
            len({one["stream"] for one in gate.events(action="rejected") if one["id"] not in earlier}) == 2
        ),
        "both to read it again",
    )
    feed = tmp_path / "feed.jsonl"  # an exporter that is still starting at the end gets only seconds
    wait_for(lambda: feed.exists() and feed.stat().st_size, "the exporter to deliver")
    assert len(psutil.Process(gate.pid).children(recursive=True)) == 3

    with only(gate, 1):
        sock = gate.connect()
        sock.sendall(head("GET", "http://origin.test/hold"))
        wait_for(lambda: origin.requests, "the request to be under way")
    with sock:
        for pid in (*pids(gate), gate.pid):  # as a service manager does
            os.kill(pid, signal.SIGTERM)
        wait_for(lambda: gate.api("GET", "/readyz").status_code == 503, "the draining")
        origin.release()
        assert read_reply(sock).status == 200
    assert gate.process.wait(DEADLINE) == 0
    delivered = [json.loads(line) for line in feed.read_text().splitlines()]
    written = [(event["stream"], event["seq"]) for event in gate.events()]
    assert sorted((event["stream"], event["seq"]) for event in delivered) == written
    assert not list((gate.state_dir / "gateways").iterdir())
    subprocess.run([*OUTGATE, "audit", "verify", "--state-dir", gate.state_dir], check=True, timeout=DEADLINE)


@pytest.mark.needs("valkey-server")
def test_workers_share_a_valkey_store_and_give_up_when_none_can_start(lab, tmp_path):
    with Valkey(tmp_path / "store") as store:
        gate = lab.gateway(None, *configured(tmp_path, f"store: {{url: '{store.url}'}}"))
        try:
            _, token = new_session(gate, POLICY + "limits: {requests: 2/day}")
            assert [status(gate, index, token) for index in (1, 0, 1)] == [200, 200, 429]
            store.kill()
            for pid in pids(gate):
                os.kill(pid, signal.SIGKILL)
            assert gate.process.wait(3 * DEADLINE) != 0
        finally:
            gate.kill()
    assert "Another starts in 0.4 s." in gate.stderr
    assert gate.stderr.splitlines()[-1].startswith("outgate: No worker is left. Worker")


def test_a_worker_that_cannot_start_stops_the_start_with_its_cause(lab, tmp_path):
    flags = configured(tmp_path, "admin_tls: {certificate: absent.pem, key: absent.pem}")
    with pytest.raises(RuntimeError, match=r"Worker 1 cannot start\. `admin_tls` cannot use") as failure:
        lab.gateway(POLICY, *flags)
    assert str(failure.value).count("admin_tls") == 1
