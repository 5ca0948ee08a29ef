"""However much a peer sends, a real mitmdump with default settings holds little of it."""

import contextlib
import hashlib
import random
import re
import threading
from pathlib import Path

import pytest
from websockets.sync.client import connect

from outgate.mitmproxy_addon.buffers import MAX_HELD_BODIES, MAX_TOTAL
from outgate.mitmproxy_addon.streaming import MAX_HELD_REQUEST
from tests.lab import addresses
from tests.lab.http2_peer import http2_client
from tests.lab.proxy_client import connected, head, read_exactly, read_reply
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE
from tests.mitmproxy_addon.running import Mitmproxy

pytestmark = pytest.mark.needs("curl")

MIB = 1 << 20
HUGE = 192 * MIB
LITTLE = 128 * MIB  # a held request is copied a few times on its way out
POLICY = """
version: 1
allow:
  - origin.test
  - git.test
  - {host: bulk.test, paths: ["/open/**"]}
  - {host: tunnel.test, handling: raw, ports: [9]}
"""
NEIGHBOUR = """
import asyncio
from mitmproxy import http

async def requestheaders(flow):
    if flow.request.path == "/open/hang":
        await asyncio.Event().wait()
    if flow.request.path == "/echo?whole":
        flow.request.stream = False

def request(flow):
    if flow.request.path.startswith("/echo?"):
        seen = "nothing" if flow.request.raw_content is None else len(flow.request.raw_content)
        flow.response = http.Response.make(418, f"saw {seen}")

def responseheaders(flow):
    if flow.request.path.endswith("&whole"):
        flow.response.stream = False

def response(flow):
    if flow.request.path.endswith("&whole"):
        flow.response.text = f"saw {len(flow.response.raw_content)}"
"""


@pytest.fixture(scope="module")
def stock(shared_lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("memory")
    (directory / "neighbour.py").write_text(NEIGHBOUR)
    running = Mitmproxy(directory, shared_lab.ca, POLICY, "-s", directory / "neighbour.py")
    yield running
    running.stop()


@pytest.fixture
def bulk(dns, raw_origin):
    """Serves `handler` as bulk.test, plain and over TLS."""

    def serve(handler):
        dns.set("bulk.test", addresses.RAW)
        raw_origin(handler, port=80)
        raw_origin(handler, tls="bulk.test", port=443)

    return serve


@contextlib.contextmanager
def growing_less_than(stock, most=LITTLE):
    def size(field):
        return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{stock.pid}/status").read_text())[1]) << 10

    Path(f"/proc/{stock.pid}/clear_refs").write_text("5")  # restarts the peak
    before = size("VmRSS")
    yield
    print(f"peak growth: {(size('VmHWM') - before) / MIB:.0f} MiB")
    assert size("VmHWM") - before < most
    assert stock.run("curl", "-fsS", "https://origin.test/").stdout == "hello"


def zeros(tmp_path, size):
    with (path := tmp_path / "zeros").open("wb") as file:
        file.truncate(size)
    return path


def upload(stock, url, path, stated, *flags):
    with path.open("rb") as file:
        source = path if stated else "-"
        return stock.run("curl", "-sS", "-H", "Expect:", "-T", source, *flags, url, stdin=file)


def flood(sock, size=HUGE, piece=bytes(MIB), timeout=1):
    """Send until the peer stops reading or hangs up. Returns how much it took."""
    sent = 0
    sock.settimeout(timeout)
    with contextlib.suppress(OSError):
        while sent < size:
            sock.sendall(piece)
            sent += len(piece)
    return sent


def digesting(sock):
    request, digest = read_head(sock).lower(), hashlib.sha256()
    with sock.makefile("rb") as body:
        if stated := re.search(rb"content-length: (\d+)", request):
            for start in range(0, int(stated[1]), MIB):
                digest.update(body.read(min(MIB, int(stated[1]) - start)))
        else:
            while size := int(body.readline(), 16):
                digest.update(body.read(size + 2)[:-2])
            body.readline()
    sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 64\r\n\r\n" + digest.hexdigest().encode())


WAYS = pytest.mark.parametrize(
    ("scheme", "version"), [("http", "--http1.1"), ("https", "--http1.1"), ("https", "--http2")]
)
FRAMINGS = pytest.mark.parametrize("stated", [True, False], ids=["stated", "chunked"])


@FRAMINGS
def test_an_upload_to_a_denied_host_is_refused_and_not_held(stock, canary, stated, tmp_path):
    with growing_less_than(stock):
        answer = upload(stock, "http://canary.test/", zeros(tmp_path, HUGE), stated)
    assert "host_not_allowed" in answer.stdout, answer.stderr
    canary.assert_untouched()


@FRAMINGS
@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
def test_nor_is_one_that_is_denied_inside_a_connect(stock, bulk, version, stated, tmp_path):
    bulk(digesting)
    with growing_less_than(stock):
        answer = upload(stock, "https://bulk.test/closed", zeros(tmp_path, HUGE), stated, version)
    assert "request_not_allowed" in answer.stdout, answer.stderr


def test_nor_one_that_goes_on_after_its_refusal(stock, canary):
    with growing_less_than(stock), stock.connect() as sock:
        sock.sendall(head("PUT", "http://canary.test/", "Host: canary.test", f"Content-Length: {HUGE}"))
        flood(sock)
        assert b" 403 " in read_head(sock)


@WAYS
@FRAMINGS
def test_an_allowed_upload_arrives_whole(stock, bulk, scheme, version, stated, tmp_path):
    bulk(digesting)
    path = zeros(tmp_path, HUGE)
    with path.open("r+b") as file:
        for place in range(0, HUGE, MIB - 1):  # so that a reordered piece shows
            file.seek(place)
            file.write(b"%d" % place)
        file.seek(0)
        expected = hashlib.file_digest(file, "sha256").hexdigest()
    with growing_less_than(stock):
        answer = upload(stock, f"{scheme}://bulk.test/open/up", path, stated, version)
    assert answer.stdout == expected, answer.stderr


@WAYS
def test_a_download_of_text_with_no_length_arrives_whole(stock, bulk, scheme, version):
    def handler(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Type: text/plain\r\nTransfer-Encoding: chunked\r\n\r\n")
        flood(sock, piece=b"100000\r\n" + bytes(MIB) + b"\r\n", timeout=DEADLINE)
        sock.sendall(b"0\r\n\r\n")

    bulk(handler)
    flags = (version, "-o", "/dev/null", "-w", "%{size_download}")
    with growing_less_than(stock):
        assert stock.run("curl", "-fsS", *flags, f"{scheme}://bulk.test/open/down").stdout == str(HUGE)


def test_a_download_waits_for_an_http2_client_that_keeps_its_window_shut(stock, bulk):
    taken, stalled = [], threading.Event()

    def handler(sock):
        read_head(sock)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % HUGE)
        taken.append(flood(sock))
        stalled.set()

    bulk(handler)
    with growing_less_than(stock), http2_client(stock, "bulk.test", settings={4: 0}) as client:
        assert client.head_of(client.request("GET", "/open/down")).status == 200
        assert stalled.wait(DEADLINE)
    assert 0 < taken[0] < LITTLE


def test_an_http2_upload_waits_for_an_origin_that_does_not_read(stock, bulk, tmp_path):
    done = threading.Event()
    bulk(lambda sock: done.wait(DEADLINE))
    flags = ("--http2", "--speed-limit", "1", "--speed-time", "1", "-m", "4", "-w", "%{size_upload}")
    with growing_less_than(stock):
        answer = upload(stock, "https://bulk.test/open/up", zeros(tmp_path, HUGE), True, *flags)
        done.set()
    assert int(answer.stdout) < LITTLE


@pytest.mark.parametrize(
    "start",
    [
        head("PUT", "http://bulk.test/open/hang", "Host: bulk.test", f"Content-Length: {HUGE}"),
        head("GET", "http://origin.test/hold", "Host: origin.test"),
        b"GET http://canary.test/ HTTP/1.1\r\nX-Endless: ",
        head("PUT", "http://canary.test/", "Host: canary.test", "Transfer-Encoding: chunked") + b"1;",
        head("CONNECT", "canary.test:443"),
        head("CONNECT", "tunnel.test:9"),
    ],
    ids=["during a hook", "pipelined", "head", "chunk size", "denied CONNECT", "stalled tunnel"],
)
def test_bytes_that_cannot_move_on_are_not_read_without_end(stock, origin, dns, raw_origin, start):
    done = threading.Event()
    dns.set("tunnel.test", addresses.RAW)
    raw_origin(lambda sock: done.wait(DEADLINE), port=9)
    with growing_less_than(stock), stock.connect() as sock:
        sock.sendall(start)
        flood(sock, piece=b"a" * MIB)
        done.set()


def test_an_endless_client_hello_is_cut(stock):
    with growing_less_than(stock), connected(stock, "origin.test:443") as sock:
        record = b"\x16\x03\x01\x40\x00" + b"\x01\xff\xff\xff" * 4096
        assert flood(sock, piece=record, timeout=DEADLINE) < HUGE
    stock.wait_for_stderr("a head or a ClientHello is longer than 1 MiB")


def test_a_websocket_keeps_only_its_last_messages(stock):
    message = bytes(MIB // 2)
    with growing_less_than(stock), connect("ws://origin.test/ws", proxy=stock.proxy_url) as websocket:
        for _ in range(HUGE // MIB):
            websocket.send(message)
            assert websocket.recv(DEADLINE) == message


def test_an_endless_websocket_message_is_cut(stock):
    upgrade = ("Connection: Upgrade", "Upgrade: websocket", "Sec-WebSocket-Version: 13")
    with growing_less_than(stock), stock.connect() as sock:
        key = "Sec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ=="
        sock.sendall(head("GET", "http://origin.test/ws", "Host: origin.test", *upgrade, key))
        assert b" 101 " in read_head(sock)
        frame = b"\xfe\xff\xff" + bytes(4 + 0xFFFF)  # masked with zeros, and never the last
        sock.sendall(b"\x02" + frame)
        assert flood(sock, piece=b"\x00" + frame, timeout=DEADLINE) < HUGE
    stock.wait_for_stderr("a WebSocket message is longer than 32 MiB")


def test_many_unfinished_uploads_share_one_budget(stock, canary):
    start = head("PUT", "http://canary.test/", "Host: canary.test", f"Content-Length: {MAX_HELD_REQUEST}")
    with growing_less_than(stock, MAX_HELD_BODIES + LITTLE), contextlib.ExitStack() as clients:
        for _ in range(24):
            sock = clients.enter_context(stock.connect())
            sock.sendall(start)
            flood(sock, MAX_HELD_REQUEST - MIB)
    canary.assert_untouched()


def test_uploads_that_were_held_are_freed(stock):
    start = head(
        "PUT", "http://origin.test/echo?", "Host: origin.test", f"Content-Length: {MAX_HELD_REQUEST}"
    )
    with growing_less_than(stock, MAX_HELD_BODIES + LITTLE), stock.connect() as sock:
        for _ in range(24):
            sock.sendall(start + bytes(MAX_HELD_REQUEST))
            assert read_reply(sock).status == 418


def test_past_the_total_the_client_that_holds_most_is_cut(stock):
    start = head("PUT", "http://origin.test/echo?whole", "Host: origin.test", f"Content-Length: {1 << 40}")
    with growing_less_than(stock, MAX_TOTAL + LITTLE), stock.connect() as other, stock.connect() as sock:
        other.sendall(head("PUT", "http://origin.test/echo", "Host: origin.test", "Content-Length: 2") + b"o")
        sock.sendall(start)
        assert MAX_TOTAL - 2 * MIB <= flood(sock, 2 * MAX_TOTAL, timeout=DEADLINE) < 2 * MAX_TOTAL
        other.sendall(b"k")
        assert b" 200 " in read_head(other)
        assert read_exactly(other, 2) == b"ok"


@WAYS
@FRAMINGS
def test_padding_does_not_take_a_request_past_an_addon(stock, origin, scheme, version, stated, tmp_path):
    for size, query, seen in [
        (MAX_HELD_REQUEST, "a", MAX_HELD_REQUEST),
        (MAX_HELD_REQUEST + 1, "a", "nothing"),
        (MAX_HELD_REQUEST + 1, "whole", MAX_HELD_REQUEST + 1),
    ]:
        answer = upload(stock, f"{scheme}://origin.test/echo?{query}", zeros(tmp_path, size), stated, version)
        assert answer.stdout == f"saw {seen}", answer.stderr
    assert not origin.requests


def test_an_addon_can_ask_for_a_large_response_whole(stock):
    assert stock.run("curl", "-fsS", "http://origin.test/bytes/6000000?a&whole").stdout == "saw 6000000"


@pytest.mark.needs("git")
def test_git_pushes_more_than_is_held(stock, git_origin, tmp_path):
    git_origin.create("large.git")
    git = ("git", "-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "core.compression=0")
    assert stock.run(*git, "clone", "https://git.test/large.git", tmp_path).returncode == 0
    (tmp_path / "large").write_bytes(random.randbytes(2 * MAX_HELD_REQUEST))
    for words in (("add", "large"), ("commit", "-m", "large"), ("push", "origin", "HEAD:refs/heads/large")):
        done = stock.run(*git, *words, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
    commit = stock.run("git", "rev-parse", "HEAD", cwd=tmp_path).stdout.strip()
    assert commit in stock.run("git", "ls-remote", "origin", "large", cwd=tmp_path).stdout
