"""The leak guard through a real gateway. `origin.test` and `raw.test` are allowed, and no secret's hosts."""

import base64
import gzip
import io
import queue
import random
import ssl
import tarfile
import threading
from contextlib import contextmanager, suppress
from urllib.parse import quote

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from tests.lab.echo_origin import CODINGS, echo_origin
from tests.lab.http1_peer import OK, ask, chunk, request, tunnel
from tests.lab.http2_peer import http2_client
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE
from tests.lab.websocket_peer import connect
from tests.secrets.leaks.samples import TOKENS

VALUE = "tok_4Zq9Lm7Xw7Rv2Ke8Pd3Hs"
OTHER = VALUE[:-1] + "t"  # the control
FILE_VALUE, COMMAND_VALUE = "file_Nc6Yt1Bg5Jf8Hs2", "command_Yt1Bg5Jf8Hs2"
TOKEN = TOKENS["github_token"]
CONFIG = """
version: 1
secrets:
  KEY: {env: LAB_KEY, hosts: [api.test]}
  FILED: {file: filed, hosts: [api.test]}
  RUN: {command: [/bin/cat, "%s"], hosts: [api.test]}
"""
RULES = [
    "origin.test",
    "api.test",
    "git.test",
    "api.github.com",
    {"host": "raw.test", "ports": ["1-65535"]},
    {"host": "tools.test", "tools": ["search"]},
]
LEAK = 403, "secret_leak"
PASSED = 200, None


@pytest.fixture(scope="module")
def gate(shared_lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("leaks")
    (directory / "config.yaml").write_text(CONFIG % (directory / "printed"))
    for name, value in (("filed", FILE_VALUE), ("printed", COMMAND_VALUE)):
        (directory / name).write_text(value)
        (directory / name).chmod(0o600)
    policy = f"version: 1\nallow: {RULES}"
    running = shared_lab.gateway(policy, "--config", directory / "config.yaml", env={"LAB_KEY": VALUE})
    yield running
    running.stop()
    assert "Traceback" not in running.stderr


@pytest.fixture
def echo(lab):
    return echo_origin(lab, "origin.test", "api.test", "api.github.com", "tools.test")


@pytest.fixture
def client(gate, echo):
    with session(gate) as made:
        yield made


@contextmanager
def session(gate, http2=False, **policy):
    """A client with a session of its own, whose findings no other test has used up."""
    made = gate.api("POST", "/v1/sessions", json={"policy": {"version": 1, "allow": RULES, **policy}}).json()
    proxy = f"http://{made['id']}:{made['token']}@{gate.proxy}"
    trust = ssl.create_default_context(cafile=gate.ca_path)
    with httpx.Client(proxy=proxy, verify=trust, trust_env=False, timeout=60, http2=http2) as client:
        client.id, client.proxy_url = made["id"], proxy
        yield client


def outcome(response):
    return response.status_code, response.headers.get("x-outgate-reason")


def finding(gate, client):
    return gate.wait_for_event(kind="finding", finding="secret_leak", session=client.id)


def findings(gate, client):
    """All of them: a leak of another secret is sent last, and findings are written in order."""
    client.get(f"https://origin.test/{FILE_VALUE}")
    gate.wait_for_event(
        kind="finding",
        session=client.id,
        detail=(
            "The session tried to send the value of the secret FILED to origin.test, in the request's URL."
        ),
    )
    return [event["evidence"] for event in gate.events(kind="finding", session=client.id)[:-1]]


def in_tar(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
        member = tarfile.TarInfo(".env")
        member.size = len(data)
        tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def padded(value):
    """Long enough to be compressed, so that the value is not in the compressed bytes as it is."""
    return b"filler " * 30_000 + value.encode() + b" filler" * 100


def coded(coding, content):
    return {"content": content, "headers": {"Content-Encoding": coding}}


def aws_chunked(data):
    return b"".join(chunk(data[at : at + 9]) for at in range(0, len(data), 9)) + b"0\r\n\r\n"


PLACES = {
    "path": lambda v: {"url": f"/a/{v}"},
    "query": lambda v: {"url": f"/?q={quote(base64.b64encode(v.encode()))}"},
    "header": lambda v: {"headers": {"X-Note": v.encode().hex()}},
    "header name": lambda v: {"headers": {v.encode().hex(): "1"}},
    "basic": lambda v: {"auth": ("me", v)},
    "body": lambda v: {"content": padded(v)},
    "json": lambda v: {"json": {"text": v}},
    "streamed": lambda v: {"content": (bytes([byte]) for byte in v.encode())},
    **{name: lambda v, name=name: coded(name, CODINGS[name](padded(v))) for name in CODINGS},
    "two codings": lambda v: coded("gzip, zstd", CODINGS["zstd"](gzip.compress(padded(v)))),
    "aws-chunked": lambda v: coded("aws-chunked", aws_chunked(v.encode())),
    "gzip file": lambda v: {"content": gzip.compress(b"first") + gzip.compress(padded(v))},
    "archive in a form": lambda v: {"files": {"file": in_tar(padded(v))}},
}


def send(client, host, place, value):
    options = PLACES[place](value)
    return client.post(f"https://{host}{options.pop('url', '/')}", **options)


@pytest.mark.parametrize("http2", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_known_value_goes_only_to_its_own_host(gate, echo, place, http2):
    with session(gate, http2) as client:
        assert outcome(send(client, "origin.test", place, OTHER)) == PASSED
        assert outcome(send(client, "api.test", place, VALUE)) == PASSED
        echo.reset()
        refused = send(client, "origin.test", place, VALUE)
    assert outcome(refused) == LEAK and "the secret KEY" in refused.json()["detail"]
    assert all(VALUE not in seen.target and VALUE.encode() not in seen.body for seen in echo.requests)
    found = finding(gate, client)
    assert (found["severity"], found["host"], found["evidence"]["secret"]) == ("high", "origin.test", "KEY")


def test_a_value_in_the_method_or_over_plain_http_is_refused(client):
    assert outcome(client.get(f"http://origin.test/{OTHER}")) == PASSED
    assert outcome(client.get(f"http://origin.test/{VALUE}")) == LEAK
    assert outcome(client.request(VALUE.encode().hex(), "https://origin.test/")) == LEAK


@pytest.mark.parametrize("value", [FILE_VALUE, COMMAND_VALUE])
def test_a_value_is_known_before_any_request_has_used_it(client, value):
    assert outcome(client.post("https://origin.test/", content=value[:-1])) == PASSED
    assert outcome(client.post("https://origin.test/", content=value)) == LEAK


def test_a_body_that_was_held_for_another_rule_is_searched(client):
    def call(text):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call"}
        params = {"name": "search", "arguments": {"q": "filler " * 30_000 + text}}
        return client.post("https://tools.test/mcp", json=message | {"params": params})

    assert outcome(call(OTHER)) == PASSED
    assert outcome(call(VALUE)) == LEAK


@pytest.mark.parametrize("last", [VALUE[-1], OTHER[-1]])
def test_each_byte_arrives_at_once_except_the_one_that_completes_the_value(gate, raw_origin, last):
    arrived = queue.Queue()

    def handler(sock):
        read_head(sock)
        with suppress(ConnectionError):
            for _ in VALUE:
                arrived.put(sock.recv(1))
            sock.sendall(OK)
        arrived.put(b"")

    with tunnel(gate, "raw.test", raw_origin(handler).port) as sock:
        sock.sendall(request("POST", "/", f"Content-Length: {len(VALUE)}"))
        for char in VALUE[:-1]:
            sock.sendall(char.encode())
            assert arrived.get(timeout=DEADLINE) == char.encode()
        answer = ask(sock, last.encode())
    whole = last == VALUE[-1]
    assert (answer.status, answer.reason) == (LEAK if whole else PASSED)
    assert arrived.get(timeout=DEADLINE) == (b"" if whole else last.encode())


@pytest.mark.parametrize(("value", "expected"), [(VALUE, LEAK), (OTHER, PASSED)])
def test_trailers_are_searched(gate, echo, value, expected):
    with tunnel(gate, "origin.test", 80) as sock:
        head = request("POST", "/", "Transfer-Encoding: chunked", host="origin.test")
        answer = ask(sock, head + chunk(b"a") + b"0\r\nX-Note: %s\r\n\r\n" % value.encode())
    assert (answer.status, answer.reason) == expected
    with http2_client(gate) as peer:
        peer.data(id := peer.request("POST", end=False), b"a")
        peer.head(id, ("x-note", value), end=True)
        answer = peer.outcome(id)
    assert (answer.status, answer.reason) == expected


UNREADABLE = {
    "unknown": coded("snappy", b"abc"),
    "damaged": coded("gzip", b"not gzip"),
    "cut short": coded("zstd", CODINGS["zstd"](padded(OTHER))[:-1]),
    "three codings": coded("gzip, gzip, gzip", gzip.compress(gzip.compress(gzip.compress(b"a")))),
    "bomb": coded("zstd", CODINGS["zstd"](bytes(64 << 20))),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_cannot_be_read_is_refused_where_it_could_hide_a_value_and_else_reported(gate, echo, kind):
    for host, expected, result in (("origin.test", LEAK, "refused"), ("api.test", PASSED, "passed")):
        with session(gate) as client:
            assert outcome(client.post(f"https://{host}/", **UNREADABLE[kind])) == expected
        evidence = finding(gate, client)["evidence"]
        assert (evidence["pattern"], evidence["outcome"]) == ("unreadable", result)


def test_a_large_compressed_body_arrives_as_it_was_sent(client, echo):
    body = gzip.compress(random.Random(0).randbytes(2 << 20).hex().encode() + bytes(20 << 20), 1)
    assert outcome(client.post("https://origin.test/", **coded("gzip", body))) == PASSED
    assert echo.requests[0].body == body


def test_a_pushed_object_is_searched(gate, lab):
    lab.git_origin.create("leaks.git")
    script = """cd "$(mktemp -d)" && git clone -q https://git.test/leaks.git . && git switch -qc b$$ &&
    (seq 1000; echo KEY=$1) > .env && git add .env &&
    git -c user.name=Lab -c user.email=lab@git.test commit -qm Add && git push -q origin HEAD"""
    assert gate.run("sh", "-c", script, "sh", OTHER).returncode == 0
    assert "403" in gate.run("sh", "-c", script, "sh", VALUE).stderr


MESSAGES = {
    "text": lambda peer, value: peer.send("filler " * 30_000 + value),
    "fragments": lambda peer, value: peer.send([value[:5], value[5:11], value[11:]]),
    "two messages": lambda peer, value: (peer.send(value[:9]), peer.recv(DEADLINE), peer.send(value[9:])),
    "ping": lambda peer, value: (peer.ping(value), peer.send("after")),
}


@pytest.mark.parametrize("compression", [None, "deflate"])
@pytest.mark.parametrize("kind", MESSAGES)
def test_a_websocket_ends_at_a_known_value(gate, echo, kind, compression):
    trust = ssl.create_default_context(cafile=gate.ca_path)
    with connect("wss://origin.test/ws", proxy=gate.proxy_url, ssl=trust, compression=compression) as peer:
        assert bool(peer.protocol.extensions) == bool(compression)
        MESSAGES[kind](peer, OTHER)
        assert peer.recv(DEADLINE)
        id = gate.events(kind="request", websocket=True, verdict="allow")[-1]["id"]
        with pytest.raises(ConnectionClosed):
            MESSAGES[kind](peer, VALUE)
            peer.recv(DEADLINE)
    assert gate.wait_for_event(kind="end", id=id)["reason"] == "secret_leak"


@pytest.mark.parametrize("place", ["path", "body"])
def test_report_lets_it_pass_off_says_nothing_and_dry_run_still_refuses(gate, echo, place):
    with session(gate, leaks={"known": "report"}) as client:
        assert outcome(send(client, "origin.test", place, VALUE)) == PASSED
        assert finding(gate, client)["evidence"]["outcome"] == "passed"
    with session(gate, leaks={"known": "off"}) as client:
        assert outcome(send(client, "origin.test", place, VALUE)) == PASSED
        send(client, "origin.test", place, TOKEN)
        assert finding(gate, client)["evidence"]["pattern"] == "github_token"
    with session(gate, mode="dry-run") as client:
        assert outcome(send(client, "origin.test", place, VALUE)) == LEAK


@pytest.mark.parametrize("place", ["path", "basic", "body", "zstd", "streamed"])
def test_a_token_format_is_reported_or_blocked(gate, client, place):
    for _ in range(3):
        assert outcome(send(client, "origin.test", place, TOKEN)) == PASSED
    assert [(one["pattern"], one["outcome"]) for one in findings(gate, client)] == [
        ("github_token", "passed")
    ]
    with session(gate, leaks={"patterns": "block"}) as strict:
        assert outcome(send(strict, "origin.test", place, TOKEN[:-1])) == PASSED
        assert outcome(send(strict, "origin.test", place, TOKEN)) == LEAK


def test_a_credential_in_its_place_and_a_signed_url_are_no_alarm(gate, echo):
    scope = f"{TOKENS['aws_access_key']}/20270102/us-east-1/s3/aws4_request"
    with session(gate, leaks={"patterns": "block"}) as client:
        for response in (
            client.get("https://api.github.com/", headers={"Authorization": f"Bearer {TOKEN}"}),
            client.put("https://origin.test/", auth=("__token__", TOKENS["pypi_token"])),
            client.get("https://api.github.com/", auth=("x-access-token", TOKEN)),
            client.get(f"https://origin.test/o?X-Amz-Credential={quote(scope, safe='')}&X-Amz-Signature=0"),
            client.get(
                "https://origin.test/", headers={"Authorization": f"AWS4-HMAC-SHA256 Credential={scope}"}
            ),
        ):
            assert outcome(response) == PASSED
        assert findings(gate, client) == []
        assert outcome(client.post("https://api.github.com/gists", content=TOKEN)) == LEAK
        assert outcome(client.get(f"https://api.github.com/search/{TOKEN}")) == LEAK
        assert (
            outcome(client.get("https://origin.test/", headers={"Authorization": f"Bearer {TOKEN}"})) == LEAK
        )


def test_only_a_known_value_revokes_a_session(lab, echo, tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "version: 1\nsecrets: {KEY: {env: LAB_KEY, hosts: [api.test]}}\nfindings: {secret_leak: revoke}"
    )
    gate = lab.gateway(None, "--config", config, env={"LAB_KEY": VALUE})
    for value, revoked in ((TOKEN, None), (VALUE, True)):
        with session(gate) as client, suppress(httpx.TransportError):
            client.post("https://origin.test/", content=value)
        assert finding(gate, client).get("revoked") is revoked
        assert f"outgate_known_secret_leaks_total {1 if revoked else 0}.0" in gate.api("GET", "/metrics").text


def test_every_worker_knows_a_value_from_its_start(lab, echo, tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "version: 1\nsecrets: {KEY: {env: LAB_KEY, hosts: [api.test]}}"
    )
    gate = lab.gateway(None, "--config", config, "--workers", "2", env={"LAB_KEY": VALUE})
    for _ in range(12):  # each connection goes to either worker
        with session(gate) as client:
            assert outcome(client.post("https://origin.test/", content=VALUE)) == LEAK
            assert outcome(client.post("https://origin.test/", content=OTHER)) == PASSED


OFF = {"known": "off", "patterns": "off"}


def set_leaks(gate, client, leaks, **more):
    policy = {"version": 1, "allow": RULES, "leaks": leaks, **more}
    assert gate.api("PUT", f"/v1/sessions/{client.id}/policy", json={"policy": policy}).status_code == 200


@pytest.mark.parametrize("tightened", [True, False])
@pytest.mark.parametrize(
    ("leaks", "coding"),
    [(OFF, "identity"), ({"known": "report"}, "identity"), ({"known": "report"}, "snappy")],
)
def test_an_open_upload_meets_a_policy_that_tightens_the_guard(gate, raw_origin, leaks, coding, tightened):
    begun, arrived = threading.Event(), queue.Queue()
    rest = VALUE.encode()[::-1] if coding == "snappy" else VALUE.encode()  # a coding can hide the value

    def handler(sock):
        read_head(sock)
        sock.recv(1)
        begun.set()
        data = b""
        with suppress(ConnectionError):
            data = sock.recv(100)
            sock.sendall(OK)
        arrived.put(data)

    def body():
        yield b"a"
        assert begun.wait(DEADLINE)
        if tightened:
            set_leaks(gate, client, {"known": "block"})
        yield rest

    headers = {"Content-Encoding": coding, "Content-Length": str(1 + len(rest))}
    with session(gate, leaks=leaks) as client:
        answer = client.post(f"http://raw.test:{raw_origin(handler).port}/", content=body(), headers=headers)
    assert outcome(answer) == (LEAK if tightened else PASSED)
    assert arrived.get(timeout=DEADLINE) == (b"" if tightened else rest)


def test_an_open_websocket_meets_a_policy_that_turns_the_guard_on(gate, echo):
    with session(gate, leaks=OFF) as client, connect("ws://origin.test/ws", proxy=client.proxy_url) as peer:
        peer.send(VALUE)
        assert peer.recv(DEADLINE)
        set_leaks(gate, client, {"known": "block"})
        with pytest.raises(ConnectionClosed):
            peer.send(VALUE)
            peer.recv(DEADLINE)
    assert gate.wait_for_event(kind="end", session=client.id, websocket=True)["reason"] == "secret_leak"
