"""Each Python call that the release's manual shows, with the arguments and results that it names."""

import asyncio
import contextlib
import json
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

import outgate
from tests.lab import addresses
from tests.lab.gateway import OUTGATE
from tests.lab.waiting import wait_for
from tests.mitmproxy_addon.running import Mitmproxy
from tests.release.generate import DATA

pytestmark = pytest.mark.needs("curl")

POLICY = "version: 1\nallow: [origin.test]\nlimits: {download: 1MiB}"
NAMES = "ApiError Approval AsyncClient Client OutgateError RunResult Session SessionInfo __version__ run"


@pytest.fixture(scope="module")
def gate(shared_lab):
    running = shared_lab.gateway(None)
    yield running
    running.stop()


class Awaiting:
    """Lets one test drive an AsyncClient as it does a Client."""

    def __init__(self, client, runner):
        self._client, self._runner = client, runner

    def __getattr__(self, name):
        return lambda *words, **options: self._runner.run(getattr(self._client, name)(*words, **options))


@pytest.fixture(params=["Client", "AsyncClient"])
def client(request, gate):
    if request.param == "Client":
        with outgate.Client(state_dir=gate.state_dir) as client:
            yield client
    else:
        with asyncio.Runner() as runner:
            client = Awaiting(outgate.AsyncClient(gate.admin_url, gate.admin_token, ca=None), runner)
            yield client
            client.aclose()


def status(session, url):
    argv = ["curl", "-s", "-o", os.devnull, "-w", "%{http_code}", url]
    env = {"PATH": os.environ["PATH"], **session.env}
    return int(subprocess.run(argv, env=env, capture_output=True, check=False).stdout)


def test_every_name_is_still_there():
    assert set(NAMES.split()) <= set(outgate.__all__)
    assert all(getattr(outgate, name) for name in outgate.__all__)
    assert outgate.__version__ in subprocess.check_output([*OUTGATE, "--version"], text=True)


def test_a_block_gives_a_session_and_revokes_it(gate, monkeypatch):
    monkeypatch.setenv("OUTGATE_STATE_DIR", str(gate.state_dir))
    with outgate.Client() as client:
        with client.session(policy=DATA / "files/policy.yaml", ttl="15m", labels={"job": "build"}) as session:
            assert isinstance(session, outgate.Session) and isinstance(session, outgate.SessionInfo)
            assert session.token in session.proxy_url and session.ca_pem == gate.ca_path.read_text()
            assert status(session, "https://origin.test/") == 200
        assert status(session, "http://origin.test/") == 407


def test_an_async_block_does_too(gate):
    async def main():
        async with outgate.AsyncClient(state_dir=gate.state_dir) as client:
            with contextlib.suppress(KeyError):
                async with client.session(policy=POLICY, ttl=60) as session:
                    assert status(session, "https://origin.test/") == 200
                    raise KeyError
            return await client.show(session.id)

    assert asyncio.run(main()).state == "revoked"


def test_a_sessions_life(client):
    parent = client.create(
        policy=POLICY, ttl=timedelta(minutes=5), labels={"a": "b"}, sources=["127.0.0.7/32"]
    )
    child = client.create(policy={"version": 1, "allow": ["origin.test"]}, parent=parent.id)
    assert parent.expires_at - parent.created_at == timedelta(minutes=5)
    assert [each.id for each in client.list(labels={"a": "b"})] == [parent.id]
    assert [each.id for each in client.list(parent=parent.id)] == [child.id]

    assert status(child, "http://origin.test/bytes/1000") == 200
    (usage,) = client.show(parent.id).usage
    assert (usage.measure, usage.limit) == ("download", "1MiB") and usage.spent >= 1000
    assert [each.spent for each in client.reset(parent.id, measure="download")] == [0]

    granted = client.allow(parent.id, "v6.test", ttl="1m")
    assert [grant.host for grant in granted.grants] == ["v6.test"]
    assert status(parent, "http://v6.test/") == 200

    update = client.update(parent.id, "version: 1\nallow: [dual.test]", if_match=granted.revision)
    assert update.session.revision == granted.revision + 1
    assert "dual.test" in str(update.changes.added) and "origin.test" in str(update.changes.removed)
    assert "limits" in str(update.changes.settings)
    with pytest.raises(outgate.ApiError) as stale:
        client.update(parent.id, POLICY, if_match=granted.revision)
    assert stale.value.status == 412

    assert client.revoke(parent.id) is None
    assert status(child, "http://origin.test/") == 407


def test_a_failure_names_its_field(client):
    with pytest.raises(outgate.OutgateError) as failure:
        client.create(policy=POLICY, ttl="soon")
    assert isinstance(failure.value, outgate.ApiError)
    assert (failure.value.status, failure.value.field) == (400, "ttl") and "15m" in failure.value.detail


@pytest.mark.parametrize(
    ("vote", "options", "state", "answer"),
    [
        ("approve", {"ttl": "10m", "reason": "the release window"}, "approved", 200),
        ("approve", {"scope": "session"}, "approved", 200),
        ("deny", {"reason": "no"}, "denied", 403),
    ],
)
def test_approvals(client, vote, options, state, answer):
    session = client.create(policy="version: 1\nallow: [{host: origin.test, approval: always}]")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(status, session, "http://origin.test/")
        (asked,) = wait_for(lambda: client.approvals(session=session.id), "a request")
        assert isinstance(asked, outgate.Approval) and asked.host == "origin.test"
        assert [each.id for each in client.approvals()] == [asked.id]
        assert getattr(client, vote)(asked.id, **options).state == state
        assert waiting.result() == answer
    assert client.approval(asked.id).votes[0].reason == options.get("reason")


@pytest.fixture
def runs(cell, ca, monkeypatch):
    """`outgate.run` takes the lab's settings from the variables."""
    directory = cell.directory()
    config = {"version": 1, "upstream_dns": [addresses.DNS], "upstream_ca": [str(ca.path)]}
    (directory / "config.yaml").write_text(json.dumps(config | {"assume_public": addresses.PUBLIC_NETWORKS}))
    monkeypatch.setenv("OUTGATE_CONFIG", str(directory / "config.yaml"))
    monkeypatch.setenv("OUTGATE_STATE_DIR", str(directory / "state"))


def test_run(runs, cell, monkeypatch):
    monkeypatch.chdir(
        cell.directory({"job.sh": "curl -s https://origin.test/; curl -sf http://canary.test/"})
    )
    result = outgate.run(
        ["sh", "job.sh"], allow=["origin.test"], workspace=".", timeout=90, capture_output=True
    )
    assert isinstance(result, outgate.RunResult)
    assert (result.exit_status, result.failure, result.stdout) == (22, "policy", b"hello"), result.stderr
    assert [(each.host, each.reason) for each in result.denials] == [("canary.test", "host_not_allowed")]


def test_run_with_a_policy_a_contract_a_runtime_and_input(runs, cell):
    workspace = cell.directory({"input.txt": ""})
    files = {"policy": DATA / "files/ceiling.yaml", "contract": DATA / "files/contract.yaml"}
    command = ["sh", "-c", "cat > build/report.txt"]
    result = outgate.run(command, **files, workspace=workspace, runtime="namespace", input=b"given")
    assert (result.exit_status, result.runtime, result.stdout) == (0, "namespace", None)
    assert [(each.path, each.size) for each in result.outputs] == [("build/report.txt", 5)]
    with pytest.raises(outgate.OutgateError, match=r"missing\.yaml"):
        outgate.run(["true"], policy=workspace / "missing.yaml", capture_output=True)


@pytest.mark.needs("certutil")
def test_the_options_for_playwright(gate):
    argv = [*OUTGATE, "env", "--format", "playwright", "--state-dir", gate.state_dir]
    options = json.loads(subprocess.check_output(argv))
    assert options["proxy"]["server"] == gate.proxy_url and os.path.isdir(options["env"]["HOME"])


def test_the_addon_that_the_command_names_guards_mitmdump(ca, canary, tmp_path):
    mitmdump = Mitmproxy(tmp_path, ca, POLICY)
    try:
        assert mitmdump.run("curl", "-fsS", "https://origin.test/").stdout == "hello"
        assert "403" in mitmdump.run("curl", "-fsS", "https://canary.test/").stderr
    finally:
        mitmdump.stop()
    canary.assert_untouched()
