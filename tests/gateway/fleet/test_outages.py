"""A store that hangs, loses its data, is not fit, or wants a password and TLS."""

import os
import subprocess

import pytest

from tests.gateway.fleet.members import OPEN, answer_of, create, patient, revoke, status, write_config
from tests.lab.gateway import OUTGATE
from tests.lab.valkey import Valkey
from tests.lab.waiting import DEADLINE, wait_for

pytestmark = pytest.mark.needs("valkey-server")

PASSWORD = "correct-horse-battery"
NO_EXTRA = "import sys; sys.modules['valkey'] = None"


@pytest.fixture
def store(lab, tmp_path):
    with Valkey(tmp_path) as server:
        yield server


def refused_start(directory, store, **env):
    argv = [*OUTGATE, "serve", "--config", write_config(directory, store), "--state-dir", directory / "state"]
    argv += ["--listen", "127.0.0.1:0", "--dns", "off", "--admin", "off"]
    env = patient(directory) | env
    ended = subprocess.run(
        argv, env=os.environ | env, capture_output=True, text=True, timeout=3 * DEADLINE, check=False
    )
    assert ended.returncode == 2 and "Traceback" not in ended.stderr and PASSWORD not in ended.stderr
    return ended.stderr


def test_a_silent_store_stops_traffic_unless_there_is_grace(store, gateway, tmp_path):
    strict = gateway(OPEN, env={"OUTGATE_STORE": store.url})
    lenient = gateway(OPEN, "--config", write_config(tmp_path, f"{{url: '{store.url}', grace: 1h}}"))
    limits = ("requests: 20/day", "connections: 3", "upload: 1MB")
    rated, counted, totalled = (create(strict, f"{OPEN}\nlimits: {{{limit}}}") for limit in limits)
    plain = create(lenient)
    store.freeze()
    wait_for(lambda: "store_unavailable" in answer_of(strict, None)[1], "traffic to be refused")
    assert status(strict, rated) == 503
    lenient.wait_for_stderr("go on for up to 3600 s")
    assert [status(lenient, one) for one in (None, plain, counted, totalled)] == [200, 200, 200, 503]
    assert [status(lenient, rated) for _ in range(21)] == [200] * 20 + [429]
    assert lenient.api("GET", "/readyz").status_code == 200
    store.thaw()
    for gate in (strict, lenient):
        wait_for(lambda gate=gate: status(gate, totalled) == 200, "traffic to pass again")


def test_grace_runs_out(store, gateway, tmp_path):
    config = write_config(tmp_path, f"{{url: '{store.url}', grace: 1s}}")
    gate = gateway(OPEN, "--config", config, env=patient(tmp_path))
    session = create(gate)
    store.kill()
    gate.wait_for_stderr("grace period is over")
    assert status(gate, session) == status(gate, None) == 503


def test_a_store_that_lost_writes_brings_nothing_back(store, gateway, tmp_path):
    env = {"OUTGATE_STORE": store.url, **patient(tmp_path)}
    first = gateway(None, env=env)
    kept, revoked, narrowed = (create(first) for _ in range(3))
    store.back_up()
    revoke(first, revoked)
    assert first.api("PUT", f"/v1/sessions/{narrowed['id']}/policy", json={"policy": "version: 1"}).is_success
    lost = create(first)
    late = gateway(None, env=env)  # it never knew `revoked`
    first.stop()
    store.restart(data="backup")
    late.wait_for_stderr("read anew")
    wait_for(lambda: status(late, kept) == 200, "traffic to pass again")
    assert [status(late, one) for one in (revoked, narrowed, lost)] == [407] * 3
    for one in (revoked, narrowed):  # and the store is mended, for gateways yet to start
        late.wait_for_event(session=one["id"], action="revoked", actor="gateway")
    store.restart(data="lost")
    wait_for(lambda: status(late, kept) == 407, "the lost session to end")
    wait_for(lambda: late.api("GET", "/readyz").is_success, "the gateway to be ready")
    assert status(late, create(late)) == 200


def test_without_the_extra_the_error_says_what_to_install(lab, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NO_EXTRA)
    complaint = refused_start(tmp_path, "redis://127.0.0.1:1", PYTHONPATH=str(tmp_path))
    assert "needs the Python package valkey; install Outgate with its `valkey` extra" in complaint


def test_a_password_and_tls(lab, ca, gateway, tmp_path):
    files = (ca.issue("127.0.0.1"),) * 2
    users = f"--user default off --user gate on >{PASSWORD} ~outgate:* +@all -@dangerous +info"
    with Valkey(tmp_path, *users.split(), tls=files) as server:
        url = server.url.replace("redis:", "rediss:")
        (tmp_path / "password").write_text(PASSWORD + "\n")
        sound = f"{{url: '{url}', user: gate, password: {{file: password}}, ca: {ca.path}}}"
        gate = gateway(None, "--config", write_config(tmp_path, sound), env=patient(tmp_path))
        assert status(gate, create(gate)) == 200
        wrong = sound.replace("file: password", "env: WRONG")
        assert "another user or password" in refused_start(tmp_path, wrong, WRONG=PASSWORD + "x")
        assert "not trusted" in refused_start(tmp_path, sound.replace(f", ca: {ca.path}", ""))
        assert "not trusted" in refused_start(tmp_path, sound.replace("127.0.0.1", "localhost"))
    gate.wait_for_stderr("are refused")
    assert PASSWORD not in gate.stderr
