"""Sessions with real clients, and two real gateways that share a state directory."""

import contextlib
import ssl
import threading
import time

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from outgate import ApiError, Client
from tests.lab import addresses
from tests.lab.gateway import Gateway
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE, wait_for
from tests.lab.websocket_peer import connect

PROMISE = 1 + 0.5  # seconds for a change to cut traffic, and slack for a busy machine


def allowing(*hosts, handling="inspect"):
    return {"version": 1, "handling": handling, "allow": list(hosts)}


@contextlib.contextmanager
def serving(lab, directory, beside=None):
    if beside is not None:
        (directory / "state").symlink_to(beside.state_dir)
    gate = Gateway(directory, lab.ca, None, env={"SSL_CERT_FILE": str(lab.ca.path)})
    try:
        with Client(gate.admin_url, gate.admin_token) as gate.client:
            yield gate
    finally:
        gate.stop()


@pytest.fixture(scope="module")
def first(shared_lab, tmp_path_factory):
    with serving(shared_lab, tmp_path_factory.mktemp("first")) as gate:
        yield gate


@pytest.fixture(scope="module")
def second(shared_lab, tmp_path_factory, first):
    with serving(shared_lab, tmp_path_factory.mktemp("second"), first) as gate:
        yield gate


@pytest.fixture
def client(first, lab):
    return first.client


def proxy_url(gate, session):
    return f"http://{session.id}:{session.token}@{gate.proxy}"


def curl(gate, host, session=None, *options):
    """The status of the request, or of its CONNECT if that failed."""
    env = {**session.env, "https_proxy": proxy_url(gate, session)} if session else None
    shown = "%{http_connect} %{http_code}"
    result = gate.run("curl", "-s", "-o", "/dev/null", "-w", shown, *options, f"https://{host}/", env=env)
    tunnel, request = map(int, result.stdout.split())
    return request or tunnel


@pytest.mark.needs("curl")
def test_two_sessions_cannot_use_each_others_hosts(first, client, canary, dns):
    one = client.create(policy=allowing("origin.test"), labels={"team": "a"})
    other = client.create(policy=allowing("v6.test", "canary.test"))
    assert [curl(first, host, one) for host in ("origin.test", "v6.test", "canary.test")] == [200, 403, 403]
    assert [curl(first, host, other) for host in ("origin.test", "v6.test")] == [403, 200]
    first.wait_for_event(session=one.id, host="canary.test", reason="host_not_allowed", labels={"team": "a"})
    assert "canary.test" not in dns.names
    canary.assert_untouched()


@pytest.mark.needs("curl")
def test_basic_and_bearer_and_no_token_on_disk(first, client, origin):
    session = client.create(policy=allowing("origin.test"))
    for token, status in ((session.token, 200), (session.token[:-1], 407), (first.admin_token, 407)):
        assert curl(first, "origin.test", None, "--proxy-user", f"{session.id}:{token}") == status
        bearer = f"Proxy-Authorization: Bearer {token}"
        assert curl(first, "origin.test", None, "--proxy-header", bearer) == status
    assert curl(first, "origin.test") == 407
    assert first.run("curl", "-fsS", "http://origin.test/", env=session.env).stdout == "hello"
    assert [request.header("proxy-authorization") for request in origin.requests] == [None] * 3
    stored = b"".join(path.read_bytes() for path in first.state_dir.rglob("*") if path.is_file())
    assert session.id.encode() in stored
    assert session.token.encode() not in stored and session.token not in first.stderr


@pytest.mark.needs("git")
def test_git_gives_its_credentials_when_challenged(first, client, git_origin, tmp_path):
    git_origin.create("project.git")
    challenges = len(first.events(reason="no_session", host="git.test"))
    with client.session(policy=allowing("git.test")) as session:
        result = first.run("git", "clone", "https://git.test/project.git", tmp_path, env=session.env)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "README").exists()
    assert len(first.events(reason="no_session", host="git.test")) > challenges


@pytest.mark.needs("curl", "dig")
def test_identity_by_source(first, second, client):
    def dig(source, name):
        server = (f"@{first.dns.address}", "-p", str(first.dns.port))
        return first.run("dig", "-b", source, *server, "+timeout=30", name).stdout

    inside = ("--interface", "127.0.5.9")
    unrelated = client.create(policy=allowing("origin.test", "v6.test"))
    with client.session(policy=allowing("origin.test"), sources=["127.0.5.0/24"]) as owner:
        assert [curl(first, host, None, *inside) for host in ("origin.test", "v6.test")] == [200, 403]
        assert addresses.ORIGIN in dig("127.0.5.9", "origin.test")
        assert "NXDOMAIN" in dig("127.0.5.9", "v6.test")
        assert "REFUSED" in dig("127.0.6.9", "origin.test")
        assert first.events(kind="dns", session=owner.id, host="v6.test", verdict="deny")
        assert [curl(first, "origin.test", each, *inside) for each in (owner, unrelated)] == [200, 407]
        with pytest.raises(ApiError) as refused:
            second.client.create(policy=allowing(), sources=["127.0.5.128/25"])
        assert (refused.value.status, refused.value.field) == (409, "sources")
    assert curl(first, "origin.test", None, *inside) == 407
    assert "REFUSED" in dig("127.0.5.9", "origin.test")


@pytest.mark.needs("curl")
def test_every_ancestor_binds_and_children_end_with_it(first, client):
    hosts = ("origin.test", "v6.test", "dual.test")
    root = client.create(policy=allowing("origin.test", "v6.test"))
    child = client.create(policy=allowing("origin.test", "dual.test"), parent=root.id)
    grandchild = client.create(policy=allowing("*"), parent=child.id)
    assert [curl(first, host, grandchild) for host in hosts] == [200, 403, 403]
    client.allow(root.id, "dual.test")
    assert curl(first, "dual.test", grandchild) == 200
    client.revoke(child.id)
    assert [curl(first, "origin.test", each) for each in (root, child, grandchild)] == [200, 407, 407]
    assert client.show(grandchild.id).state == "parent_ended"


class Streams:
    """A download, server-sent events and a WebSocket through one gateway, and when each of them ended."""

    def __init__(self, gate, session, download_port):
        self.ended, self._flowing = {}, set()
        self._proxy = proxy_url(gate, session)
        self._trust = session.env["SSL_CERT_FILE"]
        self._start("download", self._read, f"https://raw.test:{download_port}/")
        self._start("events", self._read, "https://origin.test/sse")
        self._start("websocket", self._listen, "wss://origin.test/ws")

    @property
    def flowing(self):
        return len(self._flowing) == 3

    def _start(self, name, consume, url):
        def run():
            with contextlib.suppress(httpx.TransportError, ConnectionClosed):
                consume(name, url, ssl.create_default_context(cafile=self._trust))
            self.ended[name] = time.time()

        threading.Thread(target=run, daemon=True).start()

    def _read(self, name, url, trust):
        with httpx.stream("GET", url, proxy=self._proxy, verify=trust, timeout=2 * DEADLINE) as response:
            for _ in response.raise_for_status().iter_raw():
                self._flowing.add(name)

    def _listen(self, name, url, trust):
        with connect(url, proxy=self._proxy, ssl=trust) as peer:
            peer.send("echo")
            while peer.recv():
                self._flowing.add(name)


def endless(sock):
    read_head(sock)
    sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000000\r\n\r\n")
    while True:
        sock.sendall(bytes(8192))
        time.sleep(0.02)


@pytest.mark.parametrize("cause", ["revoked", "parent revoked", "expired", "narrowed", "grant lapsed"])
def test_a_change_cuts_open_traffic_on_every_gateway(first, second, client, raw_origin, cause):
    port = raw_origin(endless, tls=True).port
    hosts = ("origin.test", f"raw.test:{port}")
    bystander = client.create(policy=allowing(*hosts))
    opened = []
    for handling in ("inspect", "tunnel"):
        parent = client.create(policy=allowing(*hosts, handling=handling))
        listed = () if cause == "grant lapsed" else hosts
        ttl = 5 if cause == "expired" else 600
        session = client.create(policy=allowing(*listed, handling=handling), ttl=ttl, parent=parent.id)
        for host in set(hosts) - set(listed):
            client.allow(session.id, host)
        second.client.show(session.id)
        opened.append((session, [Streams(gate, session, port) for gate in (first, second)]))
    untouched = Streams(second, bystander, port)
    everything = [untouched, *(streams for _, pair in opened for streams in pair)]
    wait_for(lambda: all(streams.flowing for streams in everything), "traffic to flow")
    assert not any(streams.ended for streams in everything)

    def change(session):
        """Gives the time from which it binds."""
        if cause == "expired":
            return session.expires_at.timestamp()
        if cause == "grant lapsed":
            renewed = [client.allow(session.id, host, ttl=0.5) for host in hosts]
            return max(grant.expires_at.timestamp() for grant in renewed[-1].grants)
        if cause == "narrowed":
            client.update(session.id, allowing("v6.test"))
        else:
            client.revoke(session.id if cause == "revoked" else session.parent)
        return time.time()

    for session, pair in opened:
        due = change(session)
        for streams in pair:
            wait_for(lambda streams=streams: len(streams.ended) == 3, lambda: "the traffic to be cut")
            assert max(streams.ended.values()) - due < PROMISE
            assert cause != "expired" or min(streams.ended.values()) > due - 0.2
    assert not untouched.ended
    client.revoke(bystander.id)


@pytest.mark.needs("curl")
def test_sessions_survive_a_restart_and_a_crash(lab, tmp_path_factory):
    with serving(lab, tmp_path_factory.mktemp("stopped")) as stopped:
        parent = stopped.client.create(policy=allowing("origin.test", "dual.test"), sources=["127.0.7.7"])
        revoked = stopped.client.create(policy=allowing("origin.test"))
    with serving(lab, tmp_path_factory.mktemp("killed"), stopped) as killed:
        assert curl(killed, "origin.test", revoked) == 200
        child = killed.client.create(policy=allowing("v6.test"), parent=parent.id)
        killed.client.allow(child.id, "dual.test")
        killed.client.revoke(revoked.id)
        brief = killed.client.create(policy=allowing("origin.test"), ttl=1)
        killed.kill()
    wait_for(lambda: time.time() > brief.expires_at.timestamp(), "a session to expire")
    with serving(lab, tmp_path_factory.mktemp("last"), stopped) as last:
        assert [curl(last, host, child) for host in ("dual.test", "v6.test", "origin.test")] == [
            200,
            403,
            403,
        ]
        assert [curl(last, "origin.test", each) for each in (revoked, brief)] == [407, 407]
        assert curl(last, "origin.test", None, "--interface", "127.0.7.7") == 200
        last.wait_for_event(kind="session", session=brief.id, action="expired")
