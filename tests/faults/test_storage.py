"""A state directory on a full disk, and a session store that is locked, damaged or put back from a backup."""

import contextlib
import errno
import sqlite3
import subprocess
from concurrent.futures import ThreadPoolExecutor

import dns.rcode
import pytest

from tests.faults.trial import POLICY, Trial
from tests.lab import addresses as at
from tests.lab.gateway import Gateway
from tests.lab.waiting import wait_for

METERED = POLICY.replace("limits: {", "limits: {requests: 10000/hour, ")


@pytest.fixture
def cramped(lab, raw_origin, tmp_path):
    """A trial whose gateway has its state on a file system of 4 MiB."""
    (disk := tmp_path / "state").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,mode=700", "tmpfs", disk], check=True)
    with contextlib.ExitStack() as stack:
        stack.callback(subprocess.run, ["umount", "--lazy", disk], check=True)
        stack.callback((gate := Gateway(tmp_path, lab.ca, POLICY)).stop)
        yield (begun := stack.enter_context(contextlib.closing(Trial(lab, gate, raw_origin))))
        begun.conclude()


def opened(path):
    return contextlib.closing(sqlite3.connect(path, isolation_level=None, timeout=30))


def revoke(trial, session):
    return trial.gate.api("DELETE", f"/v1/sessions/{session['id']}")


def is_ready(trial):
    return trial.gate.api("GET", "/readyz").status_code == 200


@pytest.mark.needs("mount")
def test_a_full_disk_refuses_what_cannot_be_recorded(cramped):
    trial, gate, filler = cramped, cramped.gate, cramped.gate.state_dir / "filler"
    wait_for(lambda: len(trial.events(kind="end")) == 2, "the first requests to end")
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
        filler.write_bytes(bytes(5 << 20))
    wait_for(lambda: trial.get("unlisted.test").reason == "audit_unavailable", "the last page to fill")

    name, reached = trial.new_name(at.ORIGIN), len(trial.lab.origin.requests)
    for session in (None, trial.other):
        assert trial.get("origin.test", session).reason == "audit_unavailable"
        assert trial.get(name, session).reason == "audit_unavailable"
    assert trial.resolve(name).rcode() == dns.rcode.SERVFAIL
    trial.unrecorded += 1
    assert name not in trial.lab.dns.names and len(trial.lab.origin.requests) == reached
    assert gate.api("POST", "/v1/sessions", json={"policy": POLICY}).status_code == 503
    assert not is_ready(trial)
    trial.nothing_gets_out()
    trial.the_tunnel_works()
    gate.policy_path.write_text(POLICY + "deny: [later.allowed.test]")
    gate.wait_for_stderr("Reloaded")

    filler.unlink()
    assert trial.get("later.allowed.test").reason == "denied_by_rule"


def test_a_locked_store_stops_changes_and_new_leases(trial):
    metered = trial.session(METERED)
    with opened(trial.gate.state_dir / "sessions.db") as db, ThreadPoolExecutor() as threads:
        db.execute("BEGIN EXCLUSIVE")
        making = threads.submit(trial.gate.api, "POST", "/v1/sessions", json={"policy": POLICY})
        assert trial.get("origin.test", metered).reason == "store_unavailable"
        trial.meanwhile()
        assert making.result().status_code == 503
    wait_for(lambda: trial.get("origin.test", metered).status == 200, "a lease")
    assert revoke(trial, metered).is_success
    assert trial.get("origin.test", metered).reason == "no_session"


def refuses_stored_sessions(trial):
    """A revocation could now be missed, so the session that must keep working is `default`."""
    trial.wait_for_refusal(trial.other, "store_unavailable")
    wait_for(trial.the_tunnel_is_cut, "the tunnel to be cut")
    assert not is_ready(trial)
    assert trial.get(trial.new_name(at.ORIGIN)).body == b"hello"
    trial.nothing_gets_out()


def test_a_damaged_record_refuses_sessions_until_it_is_mended(trial):
    with opened(trial.gate.state_dir / "sessions.db") as db:
        id = (trial.other["id"],)
        (record,) = db.execute("SELECT record FROM sessions WHERE id = ?", id).fetchone()
        db.execute("BEGIN IMMEDIATE")
        db.execute("UPDATE changes SET latest = latest + 1")
        db.execute("UPDATE sessions SET record = '{', change = (SELECT latest FROM changes) WHERE id = ?", id)
        db.execute("COMMIT")
        refuses_stored_sessions(trial)
        db.execute("UPDATE sessions SET record = ? WHERE id = ?", (record, *id))
    wait_for(lambda: is_ready(trial), "the store to be read again")
    trial.reopen_tunnel()


@pytest.mark.parametrize("in_place", [False, True], ids=["moved in", "restored in place"])
def test_a_backup_mends_a_ruined_store_and_undoes_no_revocation(trial, tmp_path, in_place):
    store, backup = trial.gate.state_dir / "sessions.db", tmp_path / "backup.db"
    revoked = trial.session()
    with opened(store) as db, opened(backup) as copy:
        db.backup(copy)
    assert revoke(trial, revoked).is_success
    later = trial.session()

    with opened(store) as db:
        if in_place:
            db.execute("DROP TABLE changes")
        else:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            db.execute("BEGIN IMMEDIATE")
            db.execute("UPDATE changes SET latest = latest + 1")
            store.write_bytes(b"ruined" * 20_000)
            db.execute("COMMIT")  # which makes the gateway drop the pages that it has in memory
    refuses_stored_sessions(trial)

    if in_place:
        with opened(store) as db, opened(backup) as copy:
            copy.backup(db)
    else:
        for path in store.parent.glob("sessions.db*"):
            path.unlink()
        backup.rename(store)
    wait_for(lambda: is_ready(trial), lambda: f"the backup to be taken up:\n{trial.gate.stderr}")
    assert trial.get("origin.test", revoked).reason == trial.get("origin.test", later).reason == "no_session"
    trial.reopen_tunnel()
