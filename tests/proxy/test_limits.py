"""Limits as clients and origins see them."""

import asyncio
import contextlib
import shutil
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dns.message
import dns.query
import dns.rcode
import pytest

from outgate.base.capacity import Caps
from outgate.base.state_dir import StateDir
from outgate.policy.loader import parse_policy
from outgate.sessions.lifecycle import NewSession
from tests.lab.embedded import embedded_gateway
from tests.lab.hellos import hello, sni
from tests.lab.http1_peer import SWITCHING, UPGRADE, ask, read_exactly, read_message, read_to_end, request
from tests.lab.pages import content
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE, wait_for

MIB = 1 << 20
HELLO = hello(sni(b"raw.test"))


def policy(limits, handling="inspect", extra=""):
    rules = f"origin.test, '*.origin.test', {{host: raw.test, ports: ['1024-65535'], handling: {handling}}}"
    return f"version: 1\nallow: [{rules}]\n{extra}\n" + (limits and f"limits: {{{limits}}}\n")


def on_loop(gate, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, gate._loop).result(DEADLINE)


def create(gate, limits, parent=None):
    new = NewSession(parse_policy(policy(limits), "p.yaml"), 600, parent=parent)
    live, token = on_loop(gate, gate.inner.lifecycle.create(new, "admin"))
    return live.session, token


def update(gate, text):
    gate.call(gate.inner.default.replace_policy, parse_policy(text, "p.yaml"))


def get(gate, url="http://origin.test/", *headers, token=None):
    headers += (f"Proxy-Authorization: Bearer {token}",) if token else ()
    with gate.connect() as sock:
        return ask(sock, request("GET", url, *headers, host=url.split("/")[2]))


def statuses(gate, count, **options):
    return [get(gate, **options).status for _ in range(count)]


def connect(gate, port):
    sock = gate.connect()
    sock.sendall(request("CONNECT", f"raw.test:{port}", host=None))
    return sock, read_message(sock, body=False).status


def curl(gate, *arguments):
    options = ("--cacert", gate.ca_path, "--proxy", gate.proxy_url, "-sS", "-w", "%{stderr}%{http_code} ")
    argv = [shutil.which("curl"), "-q", *options, *arguments]
    return subprocess.run(argv, env={}, capture_output=True, timeout=DEADLINE, check=False)


def dig(gate, name):
    query = dns.message.make_query(name, "A", use_edns=0)
    reply = dns.query.udp(query, str(gate.dns.address), DEADLINE, gate.dns.port)
    return dns.rcode.to_text(reply.rcode()), [option.text for option in reply.options]


def echo(sock):
    while data := sock.recv(65536):
        sock.sendall(data)


@pytest.mark.needs("curl")
def test_a_rate_counts_requests_and_not_their_connect(lab):
    with embedded_gateway(lab, policy("requests: 3/hour")) as gate:
        codes = [curl(gate, "https://origin.test/").stderr for _ in range(4)]
        assert codes == [b"200 "] * 3 + [b"429 "]
        reply = get(gate)
        assert (reply.status, reply.headers["x-outgate-reason"]) == (429, "rate_limited")
        assert 1100 < int(reply.headers["retry-after"]) <= 1200
        assert len(lab.origin.requests) == 3


def test_sessions_have_their_own_budgets_and_children_draw_on_them(lab):
    with embedded_gateway(lab, None) as gate:
        (first, token), (_, other) = create(gate, "requests: 3/hour"), create(gate, "requests: 3/hour")
        _, child = create(gate, "requests: 100/hour", first.id)
        assert statuses(gate, 2, token=child) == [200, 200]
        assert statuses(gate, 2, token=token) == [200, 429]
        assert statuses(gate, 1, token=child) == [429]
        assert statuses(gate, 4, token=other) == [200, 200, 200, 429]
        on_loop(gate, gate.inner.limiter.reset(first, None, "ops"))
        assert statuses(gate, 1, token=child) + statuses(gate, 1, token=other) == [200, 429]
        assert gate.events(action="budget_reset", actor="ops", session=first.id)


@pytest.mark.parametrize("way", ["inspect", "websocket", "tunnel", "raw"])
@pytest.mark.parametrize("measure", ["upload", "download"])
def test_many_connections_never_pass_a_total(lab, raw_origin, way, measure):
    budget, clients, counts = 3 * MIB, 24, []
    sized = f"Content-Length: {8 * MIB}"
    everyone = threading.Barrier(clients + 1, timeout=DEADLINE)
    up = measure == "upload"
    question, answer = {
        "inspect": (request("POST", "/", sized) if up else request(), f"HTTP/1.1 200 OK\r\n{sized}\r\n\r\n"),
        "websocket": (UPGRADE, SWITCHING),
        "tunnel": (HELLO, b"!"),
        "raw": (b"?", b"!"),
    }[way]
    answer = answer.encode() if isinstance(answer, str) else answer
    http = way in ("inspect", "websocket")

    def pour(sock):
        with contextlib.suppress(OSError):
            sock.sendall(bytes(8 * MIB))
            sock.shutdown(socket.SHUT_WR)  # a refused request leaves its connection open
            read_to_end(sock)

    def serve(sock):
        first = read_head(sock) if http else read_exactly(sock, len(question))
        if (way, up) != ("inspect", True):
            sock.sendall(answer)
        everyone.wait()
        counts.append(len(first) + len(read_to_end(sock))) if up else pour(sock)

    def begin():
        sock, _ = connect(gate, origin.port)
        sock.sendall(question.replace(b"raw.test\r", b"raw.test:%d\r" % origin.port))
        if (way, up) != ("inspect", True):
            read_head(sock) if http else sock.recv(1)
        return sock

    def finish(sock):
        with sock:
            pour(sock) if up else counts.append(len(read_to_end(sock)))

    origin = raw_origin(serve)
    text = policy(f"{measure}: 3MiB/day", "inspect" if http else way)
    with embedded_gateway(lab, text) as gate, ThreadPoolExecutor(clients) as pool:
        socks = [begin() for _ in range(clients)]
        everyone.wait()
        list(pool.map(finish, socks))
        assert gate.wait_for_event(kind="end", reason="budget_exhausted")
        assert gate.events(verdict="deny", reason="budget_exhausted")
        reply = get(gate)
        assert (reply.status, reply.headers["x-outgate-reason"]) == (403, "budget_exhausted")
        assert int(reply.headers["retry-after"]) > 86000
        assert on_loop(gate, gate.inner.limiter.usage(gate.inner.default))[0].spent == budget
        assert len(gate.events(action="budget_warning", measure=measure)) == 1
    wait_for(lambda: len(counts) == clients, "every count")
    assert 0 < sum(counts) <= budget + clients * 100  # heads are written anew


def test_a_tunnel_that_ends_on_the_last_byte_is_whole(lab, raw_origin):
    with embedded_gateway(lab, policy("upload: 5000B, download: 5000B", "raw")) as gate:
        sock, _ = connect(gate, raw_origin(echo).port)
        with sock:
            sock.sendall(content(5000))
            sock.shutdown(socket.SHUT_WR)
            assert read_to_end(sock) == content(5000)
        assert "reason" not in gate.wait_for_event(kind="end")


def test_heads_count_as_upload(lab):
    with embedded_gateway(lab, policy("upload: 5000B")) as gate:
        assert get(gate, "http://origin.test/?" + "x" * 2000).status == 200
        assert get(gate, "http://origin.test/", "X-Data: " + "x" * 2000).status == 200
        reply = get(gate, "http://origin.test/?" + "x" * 2000)
        assert reply.status == 403
        assert "retry-after" not in reply.headers
        assert len(lab.origin.requests) == 2


@pytest.mark.needs("curl")
@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_bandwidth_slows_a_request_and_loses_nothing(lab, tmp_path, version):
    (tmp_path / "body").write_bytes(content(700_000))
    with embedded_gateway(lab, policy("bandwidth: 1MB/s")) as gate:
        began = time.monotonic()
        result = curl(gate, version, "--data-binary", f"@{tmp_path}/body", "https://origin.test/echo")
        assert result.stdout == content(700_000), result.stderr
        assert time.monotonic() - began >= 0.4


def test_the_gateways_bandwidth_slows_a_tunnel_even_in_dry_run(lab, raw_origin):
    origin = raw_origin(lambda sock: sock.sendall(content(1_400_000)))
    with embedded_gateway(lab, policy("", "raw"), caps=Caps(bandwidth=1_000_000), dry_run=True) as gate:
        began = time.monotonic()
        with connect(gate, origin.port)[0] as sock:
            assert read_to_end(sock) == content(1_400_000)
        assert time.monotonic() - began >= 0.4


def test_an_update_reaches_open_traffic(lab, raw_origin):
    origin = raw_origin(echo)
    with embedded_gateway(lab, policy("connections: 3", "raw")) as gate, contextlib.ExitStack() as stack:
        opened = [connect(gate, origin.port) for _ in range(4)]
        socks = [stack.enter_context(sock) for sock, _ in opened]
        assert [status for _, status in opened] + statuses(gate, 1) == [200, 200, 200, 429, 429]
        update(gate, policy("connections: 1, upload: 10B", "raw"))
        assert len(gate.events(kind="end", reason="rate_limited")) == 2
        for sock in socks[:3]:
            with contextlib.suppress(OSError):
                sock.sendall(bytes(100))
        assert gate.wait_for_event(kind="end", reason="budget_exhausted")["bytes_up"] == 10
        update(gate, policy("connections: 1"))
        assert statuses(gate, 3) == [200] * 3


def test_lifting_a_throttle_frees_a_waiting_transfer(lab, raw_origin):
    origin = raw_origin(lambda sock: sock.sendall(content(MIB)))
    with embedded_gateway(lab, policy("bandwidth: 100B/s", "raw")) as gate:
        _, other = create(gate, "")
        with connect(gate, origin.port)[0] as sock:
            first = read_exactly(sock, 105)
            assert get(gate, "http://origin.test/bytes/1000000", token=other).body == content(1_000_000)
            update(gate, policy("", "raw"))
            assert first + read_to_end(sock) == content(MIB)


def test_names_are_counted_before_any_lookup(lab):
    with embedded_gateway(lab, policy("names: 2/hour")) as gate:
        assert dig(gate, "one.origin.test")[1] == []
        assert get(gate, "http://two.origin.test/").status != 403
        assert dig(gate, "three.origin.test") == ("SERVFAIL", ["budget_exhausted"])
        assert get(gate, "http://three.origin.test/").status == 403
        assert get(gate, "http://origin.test/redirect?to=http://three.origin.test/").status == 403
        assert dig(gate, "two.origin.test")[1] == dig(gate, "origin.test")[1] == []
        asked = str(lab.dns.queries)
        assert "two.origin" in asked
        assert "three" not in asked


def test_the_dns_rate(lab):
    with embedded_gateway(lab, policy("dns: 2/hour")) as gate:
        answers = [dig(gate, "origin.test") for _ in range(3)]
        assert answers == [("NOERROR", [])] * 2 + [("SERVFAIL", ["rate_limited"])]


def test_dry_run_passes_what_a_limit_would_refuse(lab):
    text = policy("requests: 1/hour, download: 1000B, dns: 1/hour", extra="mode: dry-run")
    with embedded_gateway(lab, text) as gate:
        assert get(gate, "http://origin.test/bytes/500000").body == content(500_000)
        assert gate.events(verdict="would_deny", reason="budget_exhausted")
        on_loop(gate, gate.inner.limiter.reset(gate.inner.default, "download", "ops"))
        assert get(gate).status == 200
        assert gate.events(kind="request", verdict="would_deny", reason="rate_limited")
        assert [dig(gate, "origin.test")[0] for _ in range(2)] == ["NOERROR"] * 2
        assert gate.events(kind="dns", verdict="would_deny", reason="rate_limited")


def test_gateways_share_a_budget_that_outlives_them(lab):
    text, url = policy("download: 1000000B"), "http://origin.test/bytes/300000"
    with embedded_gateway(lab, text) as first:
        state = StateDir(first.state_dir)
        with embedded_gateway(lab, text, state=state) as second:
            assert [len(get(gate, url).body) for gate in (first, second, first)] == [300_000] * 3
    with embedded_gateway(lab, text, state=state) as third:
        assert 900_000 < on_loop(third, third.inner.limiter.usage(third.inner.default))[0].spent < 901_000
        with third.connect() as sock:
            sock.sendall(request("GET", url, host="origin.test"))
            assert 98_000 < len(read_to_end(sock)) < 100_100
        assert get(third).status == 403


def test_what_was_spent_survives_a_kill(lab, gateway):
    first = gateway(policy("requests: 3/hour"))
    assert statuses(first, 2) == [200, 200]
    first.kill()
    state = StateDir(first.state_dir)
    with embedded_gateway(lab, policy("requests: 3/hour"), state=state) as second:
        assert statuses(second, 2) == [200, 429]
