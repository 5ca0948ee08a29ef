"""Every kind of store, for the suites that all must pass."""

import pytest

from outgate.base.state_dir import StateDir
from outgate.sessions.sqlite.store import SqliteStore
from outgate.sessions.valkey.store import ValkeyStore
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE


@pytest.fixture(scope="module")
def shared_valkey(shared_lab, tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey"), "--appendonly", "no") as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("valkey", marks=pytest.mark.needs("valkey-server"))])
def open_store(request, tmp_path, monkeypatch):
    """Each call opens the same empty store, as another gateway would. The caller closes it."""
    if request.param == "sqlite":
        return lambda: SqliteStore(StateDir(tmp_path))
    server = request.getfixturevalue("shared_valkey")
    for module in ("server", "transactions"):  # a stall of this machine is no outage
        monkeypatch.setattr(f"outgate.sessions.valkey.{module}.TIMEOUT_SECONDS", DEADLINE)
    server.command("FLUSHALL")
    return lambda: ValkeyStore(server.settings)
