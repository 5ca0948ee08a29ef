"""The Python client, in both flavours, against a real gateway."""

import asyncio
import dataclasses
import json
import ssl
import subprocess
import sys
import threading
from contextlib import contextmanager
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import MappingProxyType

import httpx
import pytest

import outgate
from outgate import ApiError, AsyncClient, Client
from tests.lab.embedded import embedded_gateway
from tests.lab.waiting import DEADLINE

POLICY = "version: 1\nallow: [origin.test]\nlimits: {download: 1MiB}"


@pytest.fixture(scope="module")
def gate(shared_lab):
    with embedded_gateway(shared_lab, None) as running:
        yield running


@pytest.fixture(autouse=True)
def _environment(gate, monkeypatch):
    for name in ("OUTGATE_URL", "OUTGATE_TOKEN", "OUTGATE_CA", "NO_PROXY", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("OUTGATE_STATE_DIR", str(gate.state_dir))
    for name in ("http_proxy", "all_proxy"):  # which would refuse every call
        monkeypatch.setenv(name, gate.proxy_url)


@pytest.fixture
def client():
    with Client() as opened:
        yield opened


def fetch(session):
    trust = ssl.create_default_context(cafile=session.env["SSL_CERT_FILE"])
    return httpx.get("https://origin.test/", proxy=session.env["HTTPS_PROXY"], verify=trust, timeout=DEADLINE)


def test_importing_the_package_loads_no_client():
    code = "import sys, outgate; assert not {'httpx', 'pydantic', 'outgate.control'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert all(getattr(outgate, name) for name in outgate.__all__)
    assert not hasattr(outgate, "Nothing")


def test_a_session_works_in_its_block_and_shows_no_token(gate, client):
    with client.session(policy=POLICY, ttl=timedelta(minutes=15), labels={"job": "a=b&c"}) as session:
        assert fetch(session).text == "hello"
        assert abs(session.expires_at - session.created_at - timedelta(minutes=15)) < timedelta(seconds=1)
        assert [each.id for each in client.list(labels={"job": "a=b&c"})] == [session.id]
        assert session.token in session.proxy_url
        for token in (session.token, gate.admin_token):
            assert token not in repr([session, client, vars(client)])
    assert client.show(session.id).state == "revoked"
    with pytest.raises(httpx.ProxyError, match="407"):
        fetch(session)


@pytest.mark.parametrize("flavour", [Client, AsyncClient])
async def test_every_operation(flavour):
    client = flavour()

    async def call(name, *arguments, **options):
        result = getattr(client, name)(*arguments, **options)
        return await result if flavour is AsyncClient else result

    parent = await call("create", policy=POLICY, sources=["10.9.0.0/24"])
    mapping = MappingProxyType({"version": 1, "allow": ["origin.test"]})
    child = await call("create", policy=mapping, ttl="5m", parent=parent.id)
    assert [each.id for each in await call("list", parent=parent.id)] == [child.id]
    assert [grant.host for grant in (await call("allow", child.id, "b.test", ttl=60)).grants] == ["b.test"]
    with pytest.raises(ApiError) as stale:
        await call("update", child.id, POLICY, if_match=1)
    assert stale.value.status == 412
    update = await call("update", child.id, POLICY, if_match=2)
    assert (update.session.revision, update.changes.removed) == (3, ("allow b.test",))
    fetch(child)
    (usage,) = (await call("show", parent.id)).usage
    assert (usage.measure, usage.amount, usage.spent > 0) == ("download", 1 << 20, True)
    assert [each.spent for each in await call("reset", parent.id, measure="download")] == [0]
    await call("revoke", parent.id)
    assert (await call("show", child.id)).state == "parent_ended"
    await call("aclose" if flavour is AsyncClient else "close")


def test_a_list_has_every_page(client):
    with client.session(policy=POLICY) as parent:
        made = [client.create(policy=POLICY, parent=parent.id).id for _ in range(101)]
        assert [each.id for each in client.list(parent=parent.id)] == made


def test_a_file_is_sent_with_its_includes(client, tmp_path):
    (tmp_path / "agent.yaml").write_text("version: 1\ninclude: [./rules.yaml]")
    (tmp_path / "rules.yaml").write_text("version: 1\nallow: [origin.test]")
    with client.session(policy=tmp_path / "agent.yaml") as session:
        assert (session.policy_name, fetch(session).text) == ("agent", "hello")


@pytest.mark.parametrize(
    ("options", "status", "field"),
    [
        ({"policy": "allow: []"}, 400, "policy"),
        ({"policy": "policy.yaml"}, None, "policy"),
        ({"policy": Path("missing.yaml")}, None, "policy"),
        ({"ttl": 0}, 400, "ttl"),
        ({"ttl": float("nan")}, None, None),
        ({"sources": "nowhere"}, 400, "sources"),
        ({"parent": "s-0"}, 404, "parent"),
    ],
)
def test_bad_arguments(client, options, status, field):
    with pytest.raises(ApiError) as raised:
        client.create(**{"policy": POLICY, **options})
    assert (raised.value.status, raised.value.field, raised.value.detail) == (
        status,
        field,
        str(raised.value),
    )


@pytest.mark.parametrize("id", ["", "..", "a/policy", "a?b"])
def test_an_id_cannot_name_something_else(client, id):
    with pytest.raises(ApiError, match="not a session's id"):
        client.revoke(id)


def test_the_end_of_a_block(client):
    with pytest.raises(KeyboardInterrupt), client.session(policy=POLICY) as session:
        raise KeyboardInterrupt
    assert client.show(session.id).state == "revoked"
    with client.session(policy=POLICY) as session:
        client.revoke(session.id)


def test_a_failed_revocation_is_told_and_hides_nothing(lab):
    with embedded_gateway(lab, None) as gate, Client(state_dir=gate.state_dir) as client:
        quiet = client.session(policy=POLICY)
        quiet.__enter__()
        with pytest.raises(KeyError) as raised, client.session(policy=POLICY):
            gate.stop()
            raise KeyError
        assert "could not be revoked" in raised.value.__notes__[0]
        with pytest.raises(ApiError, match="Cannot reach the gateway"):
            quiet.__exit__(None, None, None)


@pytest.mark.parametrize("moment", ["making", "inside"])
async def test_cancellation_revokes_even_if_repeated(gate, moment):
    reached = asyncio.Event()
    async with AsyncClient() as client:

        async def work():
            if moment == "making":
                reached.set()
            async with client.session(policy=POLICY, labels={"cancelled": moment}):
                reached.set()
                await asyncio.Event().wait()

        task = asyncio.create_task(work())
        await reached.wait()
        while task.cancel():
            await asyncio.sleep(0.001)
        assert task.cancelled()
        assert await client.list(labels={"cancelled": moment}) == []
    gate.wait_for_event(kind="session", action="revoked", labels={"cancelled": moment})


def test_where_the_gateway_and_the_token_come_from(gate, monkeypatch, tmp_path):
    with Client(gate.admin_url + "/") as client:
        client.list()
    for arguments, complaint in [
        (("http://127.0.0.1:1",), "no token"),
        (("http://user:secret@127.0.0.1:1", "token"), "no credentials"),
        (("127.0.0.1:9080", "token"), "URL must be"),
        ((gate.admin_url, ""), "empty"),
        ((gate.admin_url, "secret\nx"), "character"),
    ]:
        with pytest.raises(ApiError, match=complaint) as raised:
            Client(*arguments)
        assert "secret" not in str(raised.value)
    monkeypatch.setenv("OUTGATE_STATE_DIR", str(tmp_path))
    with pytest.raises(ApiError, match="No gateway is running"):
        Client()
    monkeypatch.setenv("OUTGATE_URL", gate.admin_url)
    monkeypatch.setenv("OUTGATE_TOKEN", gate.admin_token)
    with Client() as client, Client(token="wrong") as unrelated, pytest.raises(ApiError) as raised:
        client.list()
        unrelated.list()
    assert raised.value.status == 401


@contextmanager
def remote(ca, body):
    """A TLS server that gives `body` to every POST."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(201)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = ca.server_context("127.0.0.1").wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"https://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_remote_gateways_ca_is_written_here(gate, client, ca, tmp_path):
    with client.session(policy=POLICY) as real:
        answer = json.dumps(dataclasses.asdict(real), default=str).replace(str(gate.state_dir), "/elsewhere")
        with remote(ca, answer) as url:
            with Client(url, "token") as wary, pytest.raises(ApiError, match="OUTGATE_CA"):
                wary.create(policy=POLICY)
            with Client(url, "token", ca=ca.path, state_dir=tmp_path) as trusting:
                session = trusting.create(policy=POLICY)
        assert fetch(session).text == "hello"
    assert "/elsewhere" not in str(session.env)
    (java_store,) = tmp_path.rglob("*.p12")
    assert f"trustStore={java_store}" in session.env["JAVA_TOOL_OPTIONS"]
    assert "trustStoreType=PKCS12" in session.env["JAVA_TOOL_OPTIONS"]


@pytest.mark.parametrize("body", ["<html>", "[]", '{"token": "secret"}'])
def test_a_strange_answer_is_not_quoted(ca, body):
    with (
        remote(ca, body) as url,
        Client(url, "token", ca=ca.path) as client,
        pytest.raises(ApiError) as raised,
    ):
        client.create(policy=POLICY)
    assert "not an Outgate control API's" in raised.value.detail and "secret" not in raised.value.detail
