"""Revocations that the store cannot take or has lost, and the addresses of sessions that have ended."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import time

import pytest

from outgate.audit.session_history import session_history
from outgate.base.state_dir import StateDir
from tests.gateway.fleet.members import OPEN, create, patient, revoke, status, write_config
from tests.lab.embedded import embedded_gateway
from tests.lab.gateway import OUTGATE
from tests.lab.tunnels import TUNNELLED, is_cut, open_tunnel, works
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE, wait_for

NOTHING = "version: 1"


def opened(state):
    return contextlib.closing(sqlite3.connect(state / "sessions.db", isolation_level=None, timeout=30))


@contextlib.contextmanager
def locked(state):
    with opened(state) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


def stored_as_ended(state, session):
    with opened(state) as db:
        return db.execute("SELECT ended_at FROM sessions WHERE id = ?", (session["id"],)).fetchone()[0]


@pytest.fixture
def state(tmp_path):
    return tmp_path / "shared-state"


@pytest.fixture
def start(lab, state):
    """Each call starts a gateway on the same state directory."""

    @contextlib.contextmanager
    def start():
        with embedded_gateway(lab, OPEN, state=StateDir(state)) as gate:
            gate.state_dir = state
            yield gate

    return start


def back_up(state):
    with opened(state) as db:
        db.execute("VACUUM INTO ?", (str(state / "backup"),))


def restore(state):
    for path in state.glob("sessions.db*"):
        path.unlink()
    shutil.copy(state / "backup", state / "sessions.db")


def test_a_revocation_binds_every_worker_while_the_store_is_locked(gateway):
    gate = gateway(OPEN, "--workers", "2")
    parent, other = create(gate, TUNNELLED), create(gate, TUNNELLED)
    child = create(gate, TUNNELLED, parent=parent["id"])
    with contextlib.ExitStack() as stack:
        tunnels = [stack.enter_context(open_tunnel(gate, child)) for _ in range(12)]
        bystander = stack.enter_context(open_tunnel(gate, other))
        assert all(map(works, tunnels))
        with locked(gate.state_dir):
            revoke(gate, parent)
            wait_for(lambda: all(map(is_cut, tunnels)), "the tunnels to be cut")
            assert works(bystander) and not stored_as_ended(gate.state_dir, child)
            assert gate.api("GET", f"/v1/sessions/{parent['id']}").json()["state"] == "revoked"
    wait_for(lambda: stored_as_ended(gate.state_dir, child), "the store to take it")
    assert [one["actor"] for one in gate.events(kind="session", action="revoked")] == ["admin"]


def test_a_finding_revokes_while_the_store_is_locked(gateway, tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "version: 1\nfindings: {denial_burst: {denials: 1, action: revoke}}"
    )
    gate = gateway(OPEN, "--config", config, "--workers", "2")
    session, other = create(gate, TUNNELLED), create(gate)
    with contextlib.ExitStack() as stack:
        tunnels = [stack.enter_context(open_tunnel(gate, session)) for _ in range(12)]
        assert all(map(works, tunnels))
        with locked(gate.state_dir):
            assert status(gate, session, "http://canary.test/") != 200
            wait_for(lambda: all(map(is_cut, tunnels)), "the tunnels to be cut")
            gate.wait_for_event(kind="finding", revoked=True)
            assert status(gate, other) == 200


def test_a_revocation_that_the_store_never_took_outlives_a_restart(start, state):
    with contextlib.ExitStack() as first, contextlib.ExitStack() as lock:
        gate = first.enter_context(start())
        revoked, kept = create(gate), create(gate)
        with start() as other:  # as a second worker would be
            assert status(other, revoked) == 200
            lock.enter_context(locked(state))
            revoke(gate, revoked)
            wait_for(lambda: status(other, revoked) == 407, "the other gateway to hear of it")
        first.close()
        with start() as gate:
            assert (status(gate, revoked), status(gate, kept)) == (407, 200)
            lock.close()
            wait_for(lambda: stored_as_ended(state, revoked), "the store to take it")


@pytest.mark.parametrize("knower", ["log", "journal"])
def test_a_backup_that_is_restored_while_no_gateway_runs_revives_nothing(start, state, knower):
    with start() as gate:
        kept, revoked, narrowed = (create(gate) for _ in range(3))
        child = create(gate, parent=revoked["id"])
        assert gate.api("POST", f"/v1/sessions/{kept['id']}/grants", json={"host": "a.test"}).is_success
        back_up(state)
        revoke(gate, revoked)
        assert gate.api("PUT", f"/v1/sessions/{narrowed['id']}/policy", json={"policy": NOTHING}).is_success
    # Retention has removed the events, or they are from before the revocation log was made.
    for path in state.glob("audit/*.jsonl" if knower == "log" else "audit/revocations.db*"):
        path.unlink()
    for _ in range(2):
        restore(state)
        with start() as gate:
            assert [status(gate, one) for one in (kept, revoked, child, narrowed)] == [200, 407, 407, 407]
            wait_for(lambda: stored_as_ended(state, narrowed), "the store to be mended")


def test_an_upgrade_keeps_a_changed_session_whatever_its_labels(start, state):
    with start() as gate:
        session = create(gate, labels={"kind": "session"})
        assert gate.api("POST", f"/v1/sessions/{session['id']}/grants", json={"host": "a.test"}).is_success
    for path in state.glob("audit/revocations.db*"):  # an earlier release has only the journal
        path.unlink()
    with start() as gate:
        assert status(gate, session) == 200


def test_a_start_reads_no_journal_that_the_log_covers(start, state, monkeypatch):
    with start() as gate:
        session = create(gate)
    assert list(session_history(state / "audit", time.time())) == [(session["id"], "created")]
    assert not list(session_history(state / "audit", time.time() + 86400))
    monkeypatch.setattr("outgate.gateway.startup.session_history", lambda *_: 1 / 0)
    with start() as gate:
        assert status(gate, session) == 200


def test_the_address_of_a_revoked_session_is_blocked_until_it_is_released(start, state):
    def cli(*words):
        argv = [*OUTGATE, "session", *words, "--state-dir", state]
        return subprocess.run(argv, capture_output=True, text=True, timeout=3 * DEADLINE, check=True).stdout

    with start() as gate:
        assert status(gate, None) == 200
        other = create(gate)
        back_up(state)
        parent = create(gate)
        child = create(gate, NOTHING, parent=parent["id"], sources=["127.0.0.1"])
        assert status(gate, None) == 403
        assert gate.api("DELETE", f"/v1/sessions/{child['id']}/sources").status_code == 400
        revoke(gate, parent)
        assert [status(gate, one) for one in (None, other, create(gate))] == [407, 407, 200]
    with start() as gate:
        assert status(gate, None) == 407
    restore(state)  # which has never heard of the session
    with start() as gate:
        assert status(gate, None) == 407
        (blocked,) = json.loads(cli("blocked", "--json"))
        assert (blocked["session"], blocked["sources"]) == (child["id"], ["127.0.0.1/32"])
        assert "Released" in cli("release", child["id"])
        assert status(gate, None) == 200
        assert gate.events(action="released", session=child["id"], actor="admin")
    with start() as gate:
        assert status(gate, None) == 200


def test_the_address_of_a_session_that_a_restored_store_lacks_is_blocked(start, state):
    with start() as gate:
        assert status(gate, None) == 200
        back_up(state)
        create(gate, NOTHING, sources=["127.0.0.1"])
    with start() as gate:
        assert status(gate, None) == 403
    restore(state)
    with start() as gate:
        assert status(gate, None) == 407


@pytest.mark.needs("valkey-server")
def test_a_fleet_keeps_revocations_through_an_outage_and_a_restored_store(lab, gateway, tmp_path):
    with Valkey(tmp_path) as store:
        config = write_config(tmp_path, f"{{url: '{store.url}', grace: 1h}}")

        def member():
            return gateway(OPEN, "--config", config, env=patient(tmp_path))

        first = member()
        kept, revoked = create(first), create(first, labels={"job": "a"})
        bound = create(first, NOTHING, sources=["127.0.0.2"])
        store.back_up()
        revoke(first, bound)
        store.kill()
        first.wait_for_stderr("go on for up to")
        (listed,) = first.api("GET", "/v1/sessions?label=job=a").json()["sessions"]
        answer = first.api("DELETE", f"/v1/sessions/{listed['id']}")
        assert answer.status_code == 503 and "is revoked on this gateway" in answer.text
        assert (status(first, revoked), status(first, kept)) == (407, 200)
        first.kill()

        store.restart(data="backup")
        fresh = member()
        assert status(fresh, revoked) == 200  # its journal knows nothing
        argv = [*OUTGATE, "serve", "--config", config, "--state-dir", first.state_dir]
        argv += ["--listen", "127.0.0.1:0", "--dns", "off", "--admin", "off"]
        with subprocess.Popen(argv, env=os.environ | patient(tmp_path), stderr=subprocess.DEVNULL) as again:
            try:
                wait_for(lambda: status(fresh, revoked) == 407, "the revocation to be stored", 3 * DEADLINE)
                wait_for(lambda: bound["id"] in fresh.api("GET", "/v1/blocked-sources").text, "the block")
            finally:
                again.terminate()
        assert status(fresh, kept) == 200
        fresh.stop()
