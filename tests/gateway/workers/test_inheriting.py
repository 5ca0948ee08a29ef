"""What one worker learns or suffers reaches the others, and a replacement. The cases share a gateway."""

import os
import resource
import signal
import socket
import ssl
import subprocess
from contextlib import suppress

import pytest

from outgate.gateway.workers.ipc import Child, WorkerEvent, encode
from outgate.secrets.cache import KEPT_OF_WORKERS, KEPT_SECONDS, RecentValues
from tests.ca.minting import mint, mount
from tests.gateway.workers.processes import echo, metric, new_session, pids, replace, status
from tests.lab import addresses
from tests.lab.proxy_client import unless_cut
from tests.lab.waiting import DEADLINE, wait_for

POLICY = "version: 1\nallow: [origin.test, dual.test, v6.test]\n"
CONFIG = """\
version: 1
workers: 2
baseline: baseline.yaml
ca: {certificate: ca/tls.crt, key: ca/tls.key}
secrets:
  TOKEN: {env: LAB_TOKEN, hosts: [origin.test], header: "Authorization: Bearer {secret}"}
"""
SECRET = b"a-secret-of-the-lab-0123456789"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("inheriting")


@pytest.fixture(scope="module")
def shared(shared_lab, directory):
    first = mint("First")
    mount(directory / "ca", first.pem, first.key_pem())
    (directory / "narrow.yaml").write_text("version: 1\nallow: [origin.test]\n")
    (directory / "wide.yaml").write_text(POLICY)
    (directory / "baseline.yaml").symlink_to("wide.yaml")
    routing = f"upstream_dns: [{addresses.DNS}]\nupstream_ca: [{shared_lab.ca.path}]\n"
    (directory / "config.yaml").write_text(
        f"{CONFIG}{routing}assume_public: {list(addresses.PUBLIC_NETWORKS)}"
    )
    running = shared_lab.gateway(POLICY, "--config", directory / "config.yaml", env={"LAB_TOKEN": SECRET})
    running.ca_path = directory / "ca" / "tls.crt"
    yield running
    running.stop()


@pytest.fixture
def gate(shared, lab):
    return shared


def test_a_value_that_one_worker_sent_is_scrubbed_by_the_other_and_by_its_own_replacement(gate):
    _, holder = new_session(gate, "version: 1\nallow: [{host: origin.test, secret: TOKEN}]")
    stars = b"*" * len(SECRET)
    assert echo(gate, 1, SECRET, holder) == stars
    wait_for(lambda: echo(gate, 0, SECRET) == stars, "the other worker to scrub it")
    replace(gate, 1)
    wait_for(lambda: echo(gate, 1, SECRET) == stars, "the replacement to scrub it")


def test_values_that_others_told_of_end_and_are_bounded():
    now = [0]
    here, there = (RecentValues("K", lambda: now[0]) for _ in range(2))
    here.publish = there.receive
    for number in range(2 * KEPT_OF_WORKERS):
        here.learn((f"minted-{number}",), 10)
    here.learn(("for-good",))
    assert len(there.patterns()) == KEPT_OF_WORKERS
    now[0] = KEPT_SECONDS + 10
    assert len(there.patterns()) == 1


def test_a_replacement_has_the_baseline_in_force_and_sees_a_link_to_an_older_file(gate, directory):
    assert status(gate, 1, host="dual.test") == 200
    old = pids(gate)
    os.kill(gate.pid, signal.SIGSTOP)  # so the link moves while no worker can see it
    try:
        for pid in old:
            os.kill(pid, signal.SIGKILL)
        (directory / "new").symlink_to("narrow.yaml")
        (directory / "new").replace(directory / "baseline.yaml")
    finally:
        os.kill(gate.pid, signal.SIGCONT)
    wait_for(lambda: not set(old) & set(pids(gate)), "both replacements")
    for index in (0, 1):
        wait_for(
            lambda at=index: unless_cut(status, gate, at, host="dual.test") == 403, "the narrow baseline"
        )

    assert metric(gate, "outgate_workers") == 2  # a scrape has each worker tell the parent what it has
    (directory / "narrow.yaml").write_text("version: 1\nallow: [")
    replace(gate, 1)
    assert [status(gate, 1, host=host) for host in ("dual.test", "origin.test")] == [403, 200]


def test_a_rotation_of_the_ca_reaches_each_worker(gate, directory):
    second = mint("Second")
    mount(directory / "ca", second.pem, second.key_pem())

    def signs(index):
        with suppress(ssl.SSLCertVerificationError):
            return echo(gate, index, b"body", trust=second.pem) == b"body"

    for index in (0, 1):
        wait_for(lambda at=index: signs(at), "the new CA")


def test_the_gateway_is_not_ready_while_any_worker_cannot_write(gate):
    limits = resource.prlimit(unwell := pids(gate)[1], resource.RLIMIT_FSIZE)
    resource.prlimit(unwell, resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        assert [status(gate, index) for index in (0, 1)] == [200, 503]
        wait_for(lambda: "journal cannot be written" in gate.api("GET", "/readyz").text, "the fault to show")
    finally:
        resource.prlimit(unwell, resource.RLIMIT_FSIZE, limits)
    wait_for(lambda: gate.api("GET", "/readyz").is_success, "the journal to recover")


def test_a_worker_is_killed_after_a_minute_of_silence_but_not_after_one_long_pause():
    ours, theirs = socket.socketpair()
    with ours, theirs, subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        child = Child(0, process.pid, ours)
        child.ready = True
        for _ in range(2):
            theirs.sendall(encode(WorkerEvent.SCRAPE))
            assert child.receive()
            for seconds in (3600, *[1] * 59):
                child.check_liveness(seconds)
        assert child.cause is None
        child.check_liveness(1)
        assert (process.wait(DEADLINE), child.cause) == (-signal.SIGKILL, "It had hung for 60 s.")
