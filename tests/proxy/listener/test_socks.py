"""SOCKS5 on the proxy's port: who a client is, what it may ask for, and how it is answered."""

import asyncio
import ipaddress
import socket
import time

import pytest

from outgate.policy.loader import parse_policy
from outgate.proxy.timeouts import Timeouts
from outgate.sessions.lifecycle import NewSession
from tests.lab import addresses as at
from tests.lab.embedded import embedded_gateway
from tests.lab.proxy_client import head, read_exactly, read_reply, read_rest
from tests.lab.waiting import DEADLINE

POLICY = f"""
version: 1
allow:
  - origin.test
  - private.test
  - {at.ORIGIN}
  - "{at.ORIGIN_V6}"
  - {{host: dual.test, handling: tunnel}}
  - {{host: closed.test, handling: raw}}
  - {{host: missing.test, handling: raw}}
"""
ANONYMOUS, BOTH = b"\5\1\0", b"\5\2\0\2"


@pytest.fixture(scope="module")
def gate(shared_lab):
    with embedded_gateway(shared_lab, POLICY) as running:
        yield running


def new_session(gate, policy_text):
    making = gate.inner.lifecycle.create(NewSession(parse_policy(policy_text, "p"), 600), "test")
    loop = gate.call(asyncio.get_running_loop)
    live, token = asyncio.run_coroutine_threadsafe(making, loop).result(DEADLINE)
    return live.record.id, token


def request(host, port=80, command=1):
    if isinstance(host, bytes):
        address = bytes([3, len(host)]) + host
    else:
        ip = ipaddress.ip_address(host)
        address = bytes([1 if ip.version == 4 else 4]) + ip.packed
    return bytes([5, command, 0]) + address + port.to_bytes(2)


def login(user, password):
    return bytes([1, len(user)]) + user + bytes([len(password)]) + password


def reply(code):
    return bytes([5, code, 0, 1]) + bytes(6)


def told(gate, sniffed):
    """All that a client hears after saying this at once."""
    with gate.connect() as sock:
        sock.sendall(sniffed)
        sock.shutdown(socket.SHUT_WR)
        return read_rest(sock)


@pytest.mark.needs("curl")
def test_curl_with_and_without_credentials(gate, origin):
    def curl(url, *more):
        return gate.run("curl", "-fsS", "--socks5-hostname", str(gate.proxy), *more, url, text=False)

    id, token = new_session(gate, "version: 1\nallow: [v6.test]")
    assert curl("https://origin.test/bytes/1").returncode == 0
    gate.wait_for_event(kind="request", path="/bytes/1", session="default")
    assert curl("https://dual.test/").returncode == 0
    assert gate.end_of(gate.wait_for_event(host="dual.test", handling="tunnel"))["via"] == "socks5"
    assert curl("https://v6.test/", "-U", f"{id}:{token}").returncode == 0
    gate.wait_for_event(kind="connect", session=id, verdict="allow", via="socks5")
    for credentials in (f"{id}:{token}", f"{id}:wrong"):
        assert curl("https://origin.test/", "-U", credentials).returncode == 97
    assert len(origin.requests) == 3


@pytest.mark.parametrize("host", [b"ORIGIN.test.", at.ORIGIN, at.ORIGIN_V6, at.ORIGIN_V6.encode()])
@pytest.mark.parametrize("piece", [1, 1000])
def test_each_kind_of_address_at_once_or_by_the_byte(gate, origin, host, piece):
    sniffed = BOTH + login(b"", b"") + request(host) + b"GET / HTTP/1.0\r\n\r\n"
    with gate.connect() as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for start in range(0, len(sniffed), piece):
            sock.sendall(sniffed[start : start + piece])
            time.sleep(0.001)
        assert read_exactly(sock, 14) == b"\5\2\1\0" + reply(0)
        assert read_reply(sock).status == 200
    assert len(origin.requests) == 1


@pytest.mark.parametrize(
    ("asked", "code", "reason"),
    [
        (request(b"canary.test"), 2, "host_not_allowed"),
        (request(at.CANARY), 2, "host_not_allowed"),
        (request(b"origin.test", 22), 2, "port_not_allowed"),
        (request(b"private.test"), 2, "private_address"),
        *((request(bad), 2, "invalid_host") for bad in (b"", b"origin.test\0", b"origin.test:80", b"\xff")),
        (request(b"closed.test"), 5, "upstream_error"),
        (request(b"missing.test"), 4, "upstream_error"),
        (request(b"origin.test", command=2), 7, "protocol_not_allowed"),
        (request("0.0.0.0", 0, command=3), 7, "protocol_not_allowed"),
        (b"\5\1\0\7", 8, "invalid_request"),
        (b"GET ", 1, "invalid_request"),
    ],
)
def test_refusals(gate, dns, canary, asked, code, reason):
    assert told(gate, ANONYMOUS + asked) == b"\5\0" + reply(code)
    event = [one for one in gate.events(via="socks5") if "reason" in one][-1]  # an earlier end may be late
    assert (event["reason"], event["session"]) == (reason, "default")
    assert "canary.test" not in dns.names
    canary.assert_untouched()


@pytest.mark.parametrize(
    ("sniffed", "answer"),
    [
        (BOTH + login(b"id", b"wrong"), b"\5\2\1\1"),
        (BOTH + login(b"t" * 43, b""), b"\5\2\1\1"),
        (BOTH + login(b"s-0123456789abcdef", b""), b"\5\2\1\1"),
        (b"\5\1\2" + login(b"alice", b""), b"\5\2\1\1"),
        (BOTH, b"\5\2\1\1"),
        (b"\5\1\1", b"\5\xff"),
        (b"\5\0", b"\5\xff"),
    ],
)
def test_bad_credentials_never_fall_back(gate, sniffed, answer):
    assert told(gate, sniffed + request(b"origin.test")) == answer
    gate.wait_for_event(via="socks5", reason="no_session")


@pytest.mark.needs("keytool")
def test_java_without_credentials(gate):
    proxy = (f"-J-DsocksProxyHost={gate.proxy.address}", f"-J-DsocksProxyPort={gate.proxy.port}")
    before = len(gate.events(via="socks5", verdict="allow"))
    argv = ("keytool", *proxy, "-printcert", "-sslserver", at.ORIGIN)
    assert "Outgate CA" in gate.run(*argv, env={"JAVA_TOOL_OPTIONS": ""}).stdout
    assert len(gate.events(via="socks5", verdict="allow")) > before


def test_a_login_name_alone_is_no_credential(gate):
    assert told(gate, BOTH + login(b"alice", b"") + request(b"origin.test")) == b"\5\2\1\0" + reply(0)


def test_socks4_is_refused(gate):
    assert told(gate, b"\4\1\0\x50\0\0\0\1\0origin.test\0") == b"\0\x5b" + bytes(6)
    assert "SOCKS4 is not supported" in gate.wait_for_event(via="socks4", verdict="deny")["detail"]


def test_what_follows_is_judged_as_after_http_connect(gate):
    sniffed = ANONYMOUS + request(b"origin.test")
    assert b"host_mismatch" in told(gate, sniffed + head("GET", "/", "Host: canary.test"))
    assert told(gate, sniffed + b"SSH-2.0-x\r\n") == b"\5\0" + reply(0)
    gate.wait_for_event(via="socks5", host="origin.test", reason="protocol_not_allowed", status=403)


def test_no_default_session_and_a_stalled_handshake(lab):
    with embedded_gateway(lab, None, Timeouts(opening=0.5)) as gate:
        assert told(gate, ANONYMOUS) == b"\5\xff"
        assert told(gate, BOTH + login(b"", b"")) == b"\5\2\1\1"
        with gate.connect() as sock:
            sock.sendall(BOTH + b"\1\5ab")
            assert read_rest(sock) == b"\5\2"
