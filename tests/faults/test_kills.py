"""`kill -9` at seeded random moments, under traffic and changes to sessions, and during the next start.

TEST_KILL_SEED and TEST_KILLS choose other moments and more of them.
"""

import contextlib
import itertools
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.faults.trial import POLICY, Trial, credentials
from tests.lab import addresses as at
from tests.lab.gateway import Gateway
from tests.lab.proxy_client import head
from tests.lab.raw import read_head
from tests.lab.waiting import wait_for

SEED, KILLS = int(os.environ.get("TEST_KILL_SEED", 1)), int(os.environ.get("TEST_KILLS", 2))


class Clients:
    """What clients were told, up to the moment at which the gateway died."""

    def __init__(self):
        self.answered, self.made, self.revoked = {}, [], []
        self._numbers = itertools.count()

    def ask(self, trial, host):
        with contextlib.suppress(OSError), trial.gate.connect() as sock:
            while True:
                path = f"/{next(self._numbers)}"
                sock.sendall(head("HEAD", f"http://{host}{path}", *credentials(trial.other)))
                if not (reply := read_head(sock)):
                    return
                self.answered[path] = "allow" if reply.startswith(b"HTTP/1.1 200") else "deny"

    def churn(self, trial):
        with contextlib.suppress(httpx.TransportError):
            while True:
                self.made.append(trial.session())
                doomed = trial.session()
                trial.gate.api("DELETE", f"/v1/sessions/{doomed['id']}").raise_for_status()
                self.revoked.append(doomed)


@pytest.fixture
def start(lab, tmp_path):
    """Starts gateways on one state directory."""
    numbers = itertools.count()
    (tmp_path / "state").mkdir(0o700)

    def another():
        (directory := tmp_path / str(next(numbers))).mkdir()
        (directory / "state").symlink_to(tmp_path / "state")
        started.callback((gate := Gateway(directory, lab.ca, POLICY)).stop)
        return gate

    with contextlib.ExitStack() as started:
        yield another


@pytest.mark.timeout(60 + 30 * KILLS)
def test_the_next_start_finds_all_that_clients_were_told(lab, raw_origin, start):
    moments, clients = random.Random(SEED), Clients()
    trial = Trial(lab, start(), raw_origin)
    for _ in range(KILLS):
        with ThreadPoolExecutor() as threads:
            revoked, answered = len(clients.revoked), len(clients.answered)
            running = [threads.submit(clients.ask, trial, host) for host in ("origin.test", at.CANARY)]
            running.append(threads.submit(clients.churn, trial))
            try:
                wait_for(lambda n=revoked: len(clients.revoked) > n, "a revocation")
                wait_for(lambda n=answered: len(clients.answered) > n + 10, "some traffic")
                time.sleep(moments.uniform(0, 0.3))  # the fault's moment, not a wait
                trial.assert_bounded()
            finally:
                trial.gate.kill()
            for each in running:
                each.result()
        with subprocess.Popen(trial.gate.process.args, stderr=subprocess.DEVNULL) as starting:
            time.sleep(moments.uniform(0.2, 0.8))
            starting.kill()

        trial.go_on_with(start())
        trial.meanwhile()
        assert trial.get("origin.test", clients.made[-1]).status == 200
        assert trial.get("origin.test", clients.revoked[-1]).reason == "no_session"
    trial.conclude()
    recorded = {one["path"]: one["verdict"] for one in trial.events(kind="request", method="HEAD")}
    assert clients.answered.items() <= recorded.items()
    for action, sessions in (("created", clients.made), ("revoked", clients.revoked)):
        assert {one["id"] for one in sessions} <= {one["session"] for one in trial.events(action=action)}
    assert len(trial.events(action="recovered")) >= KILLS
