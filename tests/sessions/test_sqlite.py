"""The SQLite file when it is too new, damaged, locked, deleted or replaced."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir
from outgate.sessions.errors import StaleCursor, StoreUnavailable
from outgate.sessions.records import Ending, SessionRecord
from outgate.sessions.sqlite import database
from outgate.sessions.sqlite.store import SqliteStore

RECORD = SessionRecord("a", "hash", "p", 1.0, 100.0, "admin")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "sessions.db"


@pytest.fixture
async def store(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_TIMEOUT_SECONDS", 0.5)
    opened = SqliteStore(StateDir(tmp_path))
    await opened.sessions.create(RECORD, {"p": "text"})
    yield opened.sessions
    await opened.close()


def run(file, statement):
    with closing(sqlite3.connect(file, isolation_level=None)) as other:
        other.execute(statement)


async def test_a_newer_schema_is_refused_at_the_start_and_while_running(store, file):
    run(file, "PRAGMA user_version = 999")
    with pytest.raises(OutgateError, match="newer Outgate; upgrade"):
        SqliteStore(StateDir(file.parent))
    with pytest.raises(StoreUnavailable, match="schema"):
        await store.changes(1)


def test_a_damaged_file_is_refused_and_left_alone(file):
    file.write_bytes(b"not a database" * 100)
    with pytest.raises(OutgateError, match="restore it"):
        SqliteStore(StateDir(file.parent))
    assert file.read_bytes() == b"not a database" * 100


async def test_gateways_can_start_together_and_the_files_are_private(tmp_path):
    with ThreadPoolExecutor(6) as threads:
        stores = list(threads.map(SqliteStore, [StateDir(tmp_path)] * 6))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o600}
    for each in stores:
        assert await each.sessions.get("a") is None
        await each.close()


async def test_a_lock_stops_writes_but_not_reads(store, file):
    with closing(sqlite3.connect(file, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreUnavailable, match="locked"):
            await store.end("a", Ending.REVOKED, 2)
        assert await store.get("a") == RECORD
    assert await store.end("a", Ending.REVOKED, 2)


@pytest.mark.parametrize("suffix", ["", "-wal", "-shm"])
@pytest.mark.parametrize("replaced", [False, True])
async def test_a_file_that_is_gone_is_not_used(store, file, suffix, replaced):
    path = file.with_name(file.name + suffix)
    moved = path.rename(file.with_name("moved"))
    if replaced:
        shutil.copy(moved, path)
    for call in (store.changes(1), store.end("a", Ending.REVOKED, 2)):
        with pytest.raises(StoreUnavailable, match="deleted or replaced"):
            await call


async def test_a_restored_copy_must_be_read_anew_even_after_it_catches_up(store, file):
    _, cursor = await store.changes(0)
    for latest in (cursor - 1, cursor + 5):
        run(file, f"UPDATE changes SET latest = {latest}")
        with pytest.raises(StaleCursor) as lost:
            await store.changes(cursor)
        assert lost.value.rewound
    assert await store.changes(0) == ([RECORD], cursor + 5)
    assert await store.changes(cursor + 5) == ([], cursor + 5)


async def test_every_gateway_takes_up_an_empty_file_once_the_old_ones_are_gone(store, file):
    second = SqliteStore(StateDir(file.parent))
    for path in file.parent.iterdir():
        path.unlink()
    with pytest.raises(StoreUnavailable, match="deleted or replaced"):
        await store.changes(1)
    file.touch(0o644)
    for each in (store, second.sessions):
        with pytest.raises(StaleCursor):
            await each.changes(1)
        assert await each.changes(0) == ([], 1)
    await store.create(RECORD, {"p": "text"})
    assert await second.sessions.get("a") == RECORD
    assert [path.stat().st_mode & 0o777 for path in file.parent.iterdir()] == [0o600] * 3
    await second.close()


@pytest.mark.parametrize("text", ["'{'", "'[]'", "'{}'", "json_set(record, '$.expires_at', 'never')"])
async def test_a_damaged_record_is_a_fault_of_the_store(store, file, text):
    run(file, f"UPDATE sessions SET record = {text}")
    with pytest.raises(StoreUnavailable, match="damaged"):
        await store.changes(0)
