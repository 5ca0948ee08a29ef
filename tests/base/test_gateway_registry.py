import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import Registration, running_gateways
from outgate.base.net import Endpoint
from outgate.base.state_dir import StateDir

PROXY, DNS = Endpoint.parse("127.0.0.1:8080"), Endpoint.parse("[::1]:5354")
GATEWAY = """
import pathlib, sys
from outgate.base.net import Endpoint
from outgate.base.gateway_registry import Registration
from outgate.base.state_dir import StateDir
with Registration(StateDir(pathlib.Path(sys.argv[1])), Endpoint.parse("127.0.0.1:1"), None):
    print("ready", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def state(tmp_path):
    return StateDir(tmp_path / "state")


def entries(state):
    return list((state.path / "gateways").iterdir())


def test_reading_creates_nothing(state):
    assert running_gateways(state) == []
    assert not state.path.exists()


def test_gateways_are_listed_newest_first_while_they_run(state):
    with Registration(state, PROXY, DNS), Registration(state, DNS, None):
        listed = [(each.pid, each.proxy, each.dns) for each in running_gateways(state)]
    assert listed == [(os.getpid(), DNS, None), (os.getpid(), PROXY, DNS)]
    assert entries(state) == []


def test_a_killed_gateway_is_dropped_and_its_entry_removed(state):
    command = [sys.executable, "-c", GATEWAY, state.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as gateway:
        assert gateway.stdout.readline() == b"ready\n"
        assert [each.pid for each in running_gateways(state)] == [gateway.pid]
        gateway.kill()
    assert len(entries(state)) == 1
    assert running_gateways(state) == []
    assert entries(state) == []


def test_a_live_pid_does_not_make_an_entry_live_even_with_many_readers(state):
    with Registration(state, PROXY, None):
        entry = entries(state)[0].read_text()
    for number in range(200):
        (state.path / "gateways" / f"{number}.json").write_text(entry)
    with ThreadPoolExecutor(4) as readers:
        assert list(readers.map(running_gateways, [state] * 4)) == [[]] * 4


@pytest.mark.parametrize("change", [{"version": 2}, {"proxy": 5}, {"dns": "nonsense"}, {"pid": None}])
def test_an_entry_of_another_release_is_kept_and_hides_no_other(state, change):
    with Registration(state, DNS, None):
        (other,) = entries(state)
        other.write_text(json.dumps(json.loads(other.read_text()) | change))
        with Registration(state, PROXY, None):
            assert [each.proxy for each in running_gateways(state)] == [PROXY]
        assert other.exists()


def test_an_unusable_register_is_a_plain_error(state):
    state.prepare()
    (state.path / "gateways").touch()
    with pytest.raises(OutgateError, match="registry of gateways"), Registration(state, PROXY, None):
        pass
