"""The same requests through mitmdump and through `serve`: the same answers, and the same events."""

import contextlib
import re
import sys

import pytest
from websockets.exceptions import ConnectionClosed

from tests.lab import addresses
from tests.lab.pages import content
from tests.lab.proxy_client import head, read_exactly
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE, wait_for
from tests.lab.websocket_peer import connect
from tests.mitmproxy_addon.running import Mitmproxy

pytestmark = pytest.mark.needs("curl")

POLICY = """
version: 1
allow:
  - origin.test
  - index.test
  - git.test
  - large.test
  - private.test
  - link-local.test
  - closed.test
  - untrusted.test
  - canary.test
  - {host: v6.test, methods: [GET], paths: ["/echo"]}
  - {host: dual.test, handling: tunnel}
  - {host: raw.test, ports: ["1024-65535"], handling: raw}
  - {host: 127.0.0.1, ports: ["1024-65535"], private: [127.0.0.0/8]}
  - {host: secret.test, secret: TOKEN}
  - {host: tools.test, tools: [search]}
  - {host: held.test, approval: always}
  - {host: scarce.test, limits: {upload: 1KiB}}
deny:
  - gone.test
approval: {timeout: 1s}
"""
BASELINE = """
version: 1
allow:
  - {host: "*", ports: ["1-65535"], handling: raw}
  - {host: 127.0.0.1, ports: ["1024-65535"], private: [127.0.0.0/8]}
  - {host: secret.test, secret: TOKEN}
deny: [canary.test]
"""
CONFIG = """
version: 1
baseline: baseline.yaml
secrets:
  TOKEN: {env: LAB_TOKEN, hosts: [secret.test], header: "Authorization: Bearer {secret}"}
"""
SECRET = "a-secret-of-the-lab-0123456789"
CALL = '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "erase"}}'
JSON = ("-H", "Content-Type: application/json")
# What curl is given, and the reason of the last decision or fault.
CASES = {
    "plain": (["http://origin.test/echo?q=1"], "allowed"),
    "http/2": (["https://origin.test/echo", "-d", "body"], "allowed"),
    "http/1.1": (["--http1.1", "https://origin.test/bytes/300000"], "allowed"),
    "plain in CONNECT": (["-p", "http://origin.test/"], "allowed"),
    "capitals": (["http://ORIGIN.test./"], "allowed"),
    "tunnel": (["https://dual.test/"], "allowed"),
    "unlisted": (["https://unlisted.test/"], "host_not_allowed"),
    "unlisted, plain": (["http://unlisted.test/"], "host_not_allowed"),
    "deny rule": (["https://gone.test/"], "denied_by_rule"),
    "baseline": (["https://canary.test/"], "denied_by_rule"),
    "port": (["https://origin.test:8080/"], "port_not_allowed"),
    "path": (["https://v6.test/echo"], "allowed"),
    "method": (["-X", "DELETE", "https://v6.test/echo"], "request_not_allowed"),
    "dot segments": (["--path-as-is", "https://v6.test/echo/../bytes/1"], "request_not_allowed"),
    "literal": ([f"http://{addresses.CANARY}/"], "host_not_allowed"),
    "private": (["https://private.test/"], "private_address"),
    "link-local": (["http://link-local.test/"], "private_address"),
    "own listener": (["--noproxy", "", "http://{proxy}/"], "private_address"),
    "own listener, CONNECT": (["--noproxy", "", "-p", "http://{proxy}/"], "private_address"),
    "Host": (["-H", "Host: canary.test", "http://origin.test/"], "host_mismatch"),
    ":authority": (["-H", "Host: canary.test", "https://origin.test/"], "host_mismatch"),
    "redirect": (["https://origin.test/redirect?to=http://private.test/"], "redirect_blocked"),
    "closed": (["http://closed.test/"], "upstream_error"),
    "bad certificate": (["https://untrusted.test/"], "upstream_error"),
    "wrong credentials": (["-U", "a:wrong", "https://origin.test/"], "no_session"),
    "wrong credentials, plain": (["-U", "a:wrong", "http://origin.test/"], "no_session"),
    "tool": ([*JSON, "-d", CALL, "http://tools.test/mcp"], "tool_not_allowed"),
    "leak in a header": (["-H", f"X-Note: {SECRET}", "https://origin.test/echo"], "secret_leak"),
    "leak in a body": (["-d", SECRET, "https://origin.test/echo"], "secret_leak"),
    "approval": (["http://held.test/"], "approval_timeout"),
    "budget": (["-d", "x" * 4096, "http://scarce.test/echo"], "budget_exhausted"),
}
COMPARED = ("kind", "session", "verdict", "reason", "host", "handling", "method", "path", "status", "source")


@pytest.fixture(scope="module")
def both(shared_lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("parity")
    (directory / "baseline.yaml").write_text(BASELINE)
    config = directory / "config.yaml"
    routing = f"upstream_dns: [{addresses.DNS}]\nupstream_ca: [{shared_lab.ca.path}]\n"
    config.write_text(f"{CONFIG}{routing}assume_public: {list(addresses.PUBLIC_NETWORKS)}\n")
    env = {"LAB_TOKEN": SECRET}
    with contextlib.ExitStack() as started:
        serve = shared_lab.gateway(POLICY, "--config", config, env=env)
        started.callback(serve.stop)
        options = ("--set", f"outgate_config={config}", "--flow-detail", "3")
        stock = Mitmproxy(directory, shared_lab.ca, POLICY, *options, env=env)
        started.callback(stock.stop)
        yield serve, stock


@pytest.fixture
def stock(both):
    return both[1]


def observe(gate, arguments):
    """What the client saw, and the events, once everything that was allowed has ended."""
    before = len(gate.events())
    seen = "%{http_connect} %{http_code} %header{x-outgate-reason}"
    arguments = [word.replace("{proxy}", str(gate.proxy)) for word in arguments]
    answer = gate.run("curl", "-s", "-o", "/dev/null", "-w", seen, *arguments)

    def settled():
        events = [e for e in gate.events()[before:] if e["kind"] in ("connect", "request", "end")]
        decided = {e["id"] for e in events if e["kind"] != "end"}
        events = [e for e in events if e["id"] in decided]  # an earlier test's traffic may end only now
        begun = {e["id"] for e in events if e.get("verdict") == "allow"}
        return begun <= {e["id"] for e in events if e["kind"] == "end"} and events

    events = wait_for(settled, lambda: f"the ends of {gate.events()[before:]}\n{gate.stderr}")
    rows = [{name: event.get(name) for name in (*COMPARED, "policy")} for event in events]
    return (answer.returncode, answer.stdout), rows


@pytest.mark.parametrize("case", CASES)
def test_the_answer_and_the_events_are_those_of_serve(both, case, dns, canary, private_canary):
    arguments, reason = CASES[case]
    for name in ("tools.test", "held.test", "scarce.test"):
        dns.set(name, addresses.ORIGIN)
    (answer, events), (stock_answer, stock_events) = (observe(gate, arguments) for gate in both)
    assert stock_answer == answer
    assert sorted(stock_events, key=str) == sorted(events, key=str)
    assert [event["reason"] for event in stock_events if event["reason"]][-1] == reason
    assert not {"unlisted.test", "gone.test", "canary.test", "held.test"} & set(dns.names)
    assert not canary.connections and not private_canary.connections


def test_a_tunnel_is_not_decrypted(stock, ca):
    assert stock.run("curl", "-fsS", "--cacert", ca.path, "https://dual.test/").returncode == 0
    assert stock.run("curl", "-fsS", "--cacert", ca.path, "https://origin.test/").returncode == 60


@pytest.mark.parametrize("host", ["origin.test", "dual.test"])
def test_a_hello_must_name_the_host_of_the_connect(stock, host, origin):
    stock.run("curl", "-s", "--connect-to", f"::{host}:443", "https://canary.test/")
    stock.wait_for_event(host=host, kind="connect", reason="host_mismatch")
    assert not origin.requests


def test_a_raw_server_may_speak_first(stock, raw_origin):
    server = raw_origin(lambda sock: sock.sendall(b"greeting\n") or sock.sendall(sock.recv(9).upper()))
    with stock.connect() as sock, sock.makefile("rb") as stream:
        sock.sendall(b"CONNECT raw.test:%d HTTP/1.1\r\n\r\n" % server.port)
        assert [stream.readline() for _ in range(3)][1:] == [b"\r\n", b"greeting\n"]
        sock.sendall(b"x")
        assert stream.read() == b"X"


def test_a_websocket_passes(stock):
    with connect("ws://origin.test/ws", proxy=stock.proxy_url) as websocket:
        websocket.send("hello")
        assert websocket.recv(DEADLINE) == "hello"
    stock.wait_for_event(kind="request", path="/ws", verdict="allow")


@pytest.mark.needs("git")
def test_pip_and_git_need_only_outgate_env(stock, python_index, git_origin, tmp_path):
    git_origin.create("stock.git")
    pip = (sys.executable, "-m", "pip", "download", "--disable-pip-version-check", "--no-cache-dir")
    for argv in [
        (*pip, "--index-url=https://index.test/simple/", "lab-app"),
        ("git", "clone", "https://git.test/stock.git", "."),
    ]:
        (directory := tmp_path / str(len(argv))).mkdir()
        done = stock.run(*argv, cwd=directory)
        assert done.returncode == 0 and list(directory.iterdir()), done.stderr


def test_an_event_is_passed_on_before_its_stream_ends(stock, origin):
    with stock.connect() as sock:
        sock.sendall(head("GET", "http://origin.test/sse", "Host: origin.test"))
        assert b" 200 " in read_head(sock)
        assert b"data: first" in read_exactly(sock, 16)


def test_a_large_download_is_passed_on_before_it_ends(stock, dns, raw_origin):
    def handler(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\nbegun")
        sock.recv(1)

    dns.set("large.test", addresses.RAW)
    raw_origin(handler, port=80)
    with stock.connect() as sock:
        sock.sendall(head("GET", "http://large.test/", "Host: large.test"))
        assert b" 200 " in read_head(sock)
        assert read_exactly(sock, 5) == b"begun"


@pytest.mark.parametrize(
    "url", ["http://origin.test/bytes/5000000", "https://origin.test/bytes/5000000?chunked=1"]
)
def test_a_streamed_download_arrives_whole(stock, url):
    assert stock.run("curl", "-fsS", url, text=False).stdout == content(5_000_000)


def test_a_secret_is_added_after_mitmproxy_has_seen_the_request(stock, dns, raw_origin):
    heads, earlier = [], len(stock.stderr)  # another test's client sends the secret itself

    def handler(sock):
        heads.append(sock.recv(65536))
        sock.sendall(b"HTTP/1.1 204 No Content\r\nX-Last: seen\r\n\r\n")

    dns.set("secret.test", addresses.RAW)
    raw_origin(handler, tls="secret.test", port=443)
    assert stock.run("curl", "-fsS", "https://secret.test/").returncode == 0
    assert f"Bearer {SECRET}".encode() in heads[0]
    wait_for(lambda: re.search("(?i)x-last: seen", stock.stderr), "mitmdump to print the flow")
    assert SECRET not in stock.stderr[earlier:]


def test_a_session_has_its_own_policy_and_its_revocation_cuts_a_connection(stock):
    made = stock.api("POST", "/v1/sessions", json={"policy": "version: 1\nallow: [v6.test]"}).json()
    assert made["ca_pem"] == stock.ca_path.read_text()
    for scheme in ("http", "https"):
        assert stock.run("curl", "-fsS", f"{scheme}://v6.test/", env=made["env"]).returncode == 0
        assert stock.run("curl", "-fsS", f"{scheme}://origin.test/", env=made["env"]).returncode != 0
    with connect("ws://v6.test/ws", proxy=made["proxy_url"]) as websocket:
        stock.api("DELETE", f"/v1/sessions/{made['id']}").raise_for_status()
        with pytest.raises(ConnectionClosed):
            websocket.recv(DEADLINE)
