"""Delivery by real `outgate serve` and `outgate run` processes."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import dns.message
import httpx
import psutil
import pytest

import outgate
from outgate.audit.events import Kind
from outgate.audit.sinks.states import sink_states
from outgate.base.state_dir import StateDir
from tests.audit.journals import DENY
from tests.audit.sinks.collector import Collector, keys
from tests.lab.gateway import OUTGATE, Gateway, journal_events
from tests.lab.waiting import DEADLINE, wait_for

POLICY = "version: 1\nallow: [origin.test]\n"


@pytest.fixture
def collector():
    with Collector() as server:
        yield server


@pytest.fixture
def config(tmp_path, collector):
    path = tmp_path / "outgate.yaml"
    path.write_text(f"version: 1\nsinks:\n- {{name: siem, type: http, url: '{collector.url}'}}\n")
    return path


@pytest.fixture
def state(tmp_path):
    (tmp_path / "state").mkdir(mode=0o700)
    return tmp_path / "state"


@pytest.fixture
def serve(lab, tmp_path, state, config):
    """Starts gateways that share `state`."""
    numbers = itertools.count()
    with contextlib.ExitStack() as started:

        def start(**options):
            (directory := tmp_path / f"gateway{next(numbers)}").mkdir()
            (directory / "state").symlink_to(state)
            gateway = Gateway(directory, lab.ca, POLICY, "--config", config, **options)
            started.callback(gateway.stop)
            return gateway

        yield start


def exporter_of(gateway, other_than=None):
    def found():
        return [one for one in psutil.Process(gateway.pid).children() if one != other_than]

    return wait_for(found, "an exporter")[0]


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def ask(gateway, count):
    """Allowed DNS queries, each of which is an event."""
    query = dns.message.make_query("origin.test", "A").to_wire()
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.settimeout(DEADLINE)
        sock.connect((str(gateway.dns.address), gateway.dns.port))
        for group in itertools.batched(range(count), 50):
            for _ in group:
                sock.send(query)
            assert [sock.recv(512)[3] & 15 for _ in group] == [0] * len(group)


def metric(gateway, name):
    lines = gateway.api("GET", "/metrics").text.splitlines()
    return float(next(line for line in lines if line.startswith(f"outgate_sink_{name}")).split()[-1])


def audit_sinks(state, *words):
    argv = [*OUTGATE, "audit", "sinks", "--state-dir", state, *words]
    return subprocess.run(argv, capture_output=True, text=True, check=False, timeout=3 * DEADLINE)


def test_100_000_events_arrive_across_an_outage_and_kills(serve, state, collector, open_journal):
    neighbour = open_journal(segment_bytes=4 << 20)  # far quicker than traffic, and read the same way

    def kill_in_mid_request(gateway, kill, status):
        collector.status = status
        for _ in range(16_500):
            neighbour.append(Kind.CONNECT, "s", DENY)
        collector.holding.clear()
        collector.answering.clear()
        ask(gateway, 250)
        assert collector.holding.wait(DEADLINE)
        kill()
        collector.status = 503
        collector.answering.set()

    for status in (200, 503, 200):
        gateway = serve()
        kill_in_mid_request(gateway, (exporter := exporter_of(gateway)).kill, status)
        exporter = exporter_of(gateway, exporter)
        kill_in_mid_request(gateway, gateway.kill, status)
        wait_for(lambda exporter=exporter: is_gone(exporter), "the exporter to go with its gateway")
    neighbour.close()
    collector.status, gateway = 200, serve()
    wait_for(lambda: sink_states(StateDir(state))[0].lag_events == 0, "the backlog", 4 * DEADLINE)
    gateway.stop()
    stored = journal_events(state)
    assert len(stored) >= 100_000
    assert keys(collector.events) == keys(stored)
    assert len(collector.events) < 1.5 * len(stored)


def test_a_stuck_sink_holds_up_no_request_no_other_sink_and_no_stop(serve, config, collector, tmp_path):
    collector.answering.clear()
    config.write_text(config.read_text() + "- {name: copy, type: file, path: copy.jsonl}\n")
    gateway = serve()
    wait_for(lambda: collector.attempts, "the sink to be stuck")
    with httpx.Client(proxy=gateway.proxy_url, trust_env=False, timeout=DEADLINE) as client:
        assert {client.get("http://origin.test/").status_code for _ in range(20)} == {200}
    wait_for(lambda: metric(gateway, 'lag_events{sink="siem"}') >= 40, "the lag to show")
    wait_for(lambda: metric(gateway, 'delivered_events_total{sink="copy"}') >= 40, "the other sink")
    assert metric(gateway, 'lag_seconds{sink="siem"}') > 0
    exporter = exporter_of(gateway)
    gateway.stop()
    assert keys(map(json.loads, (tmp_path / "copy.jsonl").read_text().splitlines())) == keys(gateway.events())
    assert f"{len(gateway.events())} for sink siem;" in gateway.stderr
    assert is_gone(exporter)


def test_two_gateways_share_a_sink_and_one_takes_over(serve, state, collector):
    first = serve()
    wait_for(lambda: collector.events, "the first gateway to hold the sink")
    second = serve()
    ask(first, 50)
    ask(second, 50)
    collector.wait_for(journal_events(state))
    first.stop()
    ask(second, 50)
    collector.wait_for(journal_events(state))
    second.stop()
    assert keys(collector.events) == keys(journal_events(state))
    assert len(collector.events) == len(keys(collector.events))
    assert [event["kind"] for event in collector.events[-2:]] == ["checkpoint", "journal"]
    assert "left in the journal" not in first.stderr + second.stderr


def test_the_exporter_has_no_privilege_and_keeps_the_loaded_settings(serve, config, collector, state):
    config.write_text(config.read_text().replace("}", ", token: {env: TOKEN}}"))
    gateway = serve(env={"TOKEN": "s3cret"})
    config.write_text("version: 1\nsinks: 7")
    (old := exporter_of(gateway)).kill()
    exporter = exporter_of(gateway, old)
    ask(gateway, 1)
    collector.wait_for(gateway.events())
    assert "s3cret" not in str(exporter.cmdline())
    status = Path(f"/proc/{exporter.pid}/status").read_text()
    assert "CapPrm:\t0000000000000000" in status
    assert "NoNewPrivs:\t1" in status
    wait_for(lambda: metric(gateway, "up") == 1, "the sink to be up")
    assert "running gateway" in audit_sinks(state, "--forget", "siem").stderr
    os.kill(exporter.pid, signal.SIGTERM)  # as a service manager does
    gateway.stop()
    assert keys(collector.events) == keys(gateway.events())


@pytest.mark.needs(root=True)
def test_the_exporter_starts_from_code_in_another_users_home(serve, collector, tmp_path):
    shutil.copytree(Path(outgate.__file__).parent, tmp_path / "home/lib/outgate")
    (tmp_path / "home").chmod(0o700)
    os.chown(tmp_path / "home", 12345, 12345)
    gateway = serve(env={"PYTHONPATH": str(tmp_path / "home/lib")})
    collector.wait_for(gateway.events())
    assert exporter_of(gateway).environ()["PYTHONPATH"].count("/proc/self/fd/") == 1


def test_a_run_delivers_or_says_what_it_leaves(cell, config, collector, state):
    flags = ["--config", config, "--state-dir", state, "--quiet"]
    collector.status = 503
    done = cell("true", flags=flags, runtime="namespace")
    assert (done.returncode, done.stderr.count("\n")) == (0, 1)
    assert f"{len(done.events())} for sink siem;" in done.stderr
    collector.status = 200
    done = cell("true", flags=flags, runtime="namespace")
    assert (done.returncode, done.stderr) == (0, "")
    assert keys(collector.events) == keys(done.events())
    config.write_text("version: 1\nsinks: [{type: stdout}]")
    done = cell("echo", "mine", flags=flags, runtime="namespace")
    assert done.stdout == "mine\n"
    assert "for sink stdout;" in done.stderr


def test_the_command_shows_tests_and_forgets(serve, state, config, collector):
    [row] = json.loads(audit_sinks(state, "--config", config, "--json").stdout)
    assert (row["name"], row["type"], row["state"]) == ("siem", "http", "new")
    serve().stop()
    row = audit_sinks(state).stdout.splitlines()[1].split()
    assert row[:6] == ["siem", "http", "stopped", "0", str(len(collector.events)), "0"]

    done = audit_sinks(state, "--config", config, "--test", "siem")
    assert (done.returncode, collector.events[-1]["action"]) == (0, "test")
    assert collector.events[-1]["id"] in done.stdout
    collector.status = 401
    config.write_text(config.read_text() + "- {type: stdout}\n")
    done = audit_sinks(state, "--config", config, "--test", "--json")
    assert (done.returncode, [one["ok"] for one in json.loads(done.stdout)]) == (1, [False, True])

    for words, said in (
        (["--test"], "--config"),
        (["--forget", "../audit"], "use one of siem"),
        (["--forget", "siem", "--config", config], "still in the config"),
    ):
        done = audit_sinks(state, *words)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert said in done.stderr
    assert audit_sinks(state, "--forget", "siem").returncode == 0
    assert sink_states(StateDir(state)) == []
