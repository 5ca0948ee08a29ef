"""What an addon can do to a request under `serve --addon`, and what it cannot."""

import gzip
import json
import random
import zlib

import pytest
from mitmproxy.net import encoding
from websockets.sync.client import connect

from outgate.base.capacity import Caps
from outgate.config import Config
from outgate.proxy.timeouts import Timeouts
from tests.lab.echo_origin import echo_origin
from tests.lab.embedded import embedded_gateway
from tests.lab.http1_peer import answering, ask, request, tunnel
from tests.lab.pages import content
from tests.lab.waiting import wait_for
from tests.proxy.addons.running import POLICY, addon, client_of, outcome

CAP = 200_000
SECRET = "tok_4Rk9Zx2Qw7Lm1Pv8Hs3N"
CONFIG = f"""
version: 1
caps: {{addon_body: {CAP}B}}
addons: [first.py, second.py]
secrets:
  TOKEN: {{env: LAB_TOKEN, hosts: [api.test]}}
"""
# Each test gives the hooks their code in a header, such as `X-Request: flow.kill()`.
FIRST = """
    import asyncio, json, logging, os, time
    from pathlib import Path
    from mitmproxy import ctx, exceptions, http

    def run(hook, flow):
        if "code" not in flow.metadata:
            names = [name for name in flow.request.headers if name.lower().startswith("x-do-")]
            flow.metadata["code"] = {name.lower()[5:]: flow.request.headers.pop(name) for name in names}
        with Path(__file__).with_name("seen").open("a") as seen:
            print(json.dumps([hook, flow.request.path, repr(flow.get_state())]), file=seen)
        exec(flow.metadata["code"].get(hook, ""), globals(), {"flow": flow})

    def requestheaders(flow): run("requestheaders", flow)
    def responseheaders(flow): run("responseheaders", flow)
    def response(flow): run("response", flow)
    def error(flow): run("error", flow)

    async def request(flow):
        await asyncio.sleep(3600 if flow.request.path == "/hang" else 0)
        run("request", flow)
"""
SECOND = """
    class Stamp:
        def requestheaders(self, flow):
            flow.request.headers["x-order"] = flow.request.headers.get("x-order", "") + "2"

    addons = [Stamp()]
"""
FAILED = 503, "addon_failed"


def do(**hooks):
    return {f"x-do-{hook}": code for hook, code in hooks.items()}


@pytest.fixture(scope="module")
def gate(shared_lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("addons")
    addon(directory, FIRST, "first.py")
    addon(directory, SECOND, "second.py")
    (directory / "config.yaml").write_text(CONFIG)
    policy = POLICY + "  - {host: api.test, secret: TOKEN}\n"
    running = shared_lab.gateway(policy, "--config", directory / "config.yaml", env={"LAB_TOKEN": SECRET})
    running.seen = directory / "seen"
    yield running
    running.stop()


@pytest.fixture(params=["http1", "http2"])
def client(gate, origin, request):
    with client_of(gate, http2=request.param == "http2") as made:
        yield made


def seen(gate, path):
    lines = map(json.loads, gate.seen.read_text().split("\n")[:-1])
    return [(hook, state) for hook, target, state in lines if target == path]


def unique(page=""):
    return f"{page}/{random.getrandbits(64):x}"


def test_hooks_and_addons_run_in_order(gate, client, origin):
    path = unique()
    assert client.post(f"https://origin.test{path}", content=b"body").text == "hello"
    assert [hook for hook, _ in seen(gate, path)] == [
        "requestheaders",
        "request",
        "responseheaders",
        "response",
    ]
    assert origin.requests[0].body == b"body"
    assert gate.wait_for_event(kind="end", path=path)["addon_edits"] == ["headers"]  # the second addon's
    client.get("https://origin.test/", headers=do(requestheaders="flow.request.headers['x-order'] = '1'"))
    assert origin.requests[1].header("x-order") == "12"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_bodies_are_rewritten_and_framed_anew(gate, client, origin, scheme):
    hooks = do(request="flow.request.content += b' up'", response="flow.response.content += b' down'")
    before = len(gate.events(kind="end", path="/echo"))
    got = client.post(f"{scheme}://origin.test/echo", content=iter([b"one ", b"two"]), headers=hooks)
    assert (got.text, origin.requests[0].body) == ("one two up down", b"one two up")
    assert origin.requests[0].header("content-length") == "10"
    (end,) = wait_for(lambda: gate.events(kind="end", path="/echo")[before:], "the end event")
    assert end["addon_edits"] == ["headers", "body", "response_body"]


def test_a_body_can_be_added_or_removed(client, origin):
    assert (
        client.post("https://origin.test/echo", headers=do(request="flow.request.text = 'new'")).text == "new"
    )
    got = client.post(
        "https://origin.test/echo", content=b"old", headers=do(request="flow.request.text = ''")
    )
    assert (got.status_code, origin.requests[1].body) == (200, b"")
    assert client.get("https://origin.test/", headers=do(response="flow.response.text = ''")).text == ""
    assert client.head("https://origin.test/", headers=do(response="flow.response.text = 'x'")).text == ""


@pytest.mark.parametrize("stream", [True, False])
def test_an_addon_cannot_frame_a_body(client, origin, stream):
    lie = "m = flow.{0}; m.stream = {1}; m.headers['content-length'] = '1'"
    lie += "; m.headers['transfer-encoding'] = 'chunked'"
    hooks = do(requestheaders=lie.format("request", stream), responseheaders=lie.format("response", stream))
    assert client.post("https://origin.test/echo", content=b"whole", headers=hooks).text == "whole"
    assert origin.requests[0].header("transfer-encoding") is None


def test_trailers_are_shown_and_can_be_set(gate, raw_origin):
    reply = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n0\r\nSum: 1\r\n\r\n"
    port = raw_origin(answering(reply, asked := [])).port
    hooks = (
        "X-Do-Request: flow.request.trailers = http.Headers(up='1')",
        "X-Do-Response: flow.response.trailers['sum'] += '2'",
    )
    with tunnel(gate, "raw.test", port) as sock:
        got = ask(sock, request("POST", "/", "Content-Length: 2", *hooks, host=f"raw.test:{port}") + b"up")
    assert (got.body, got.trailers) == (b"hi", {"sum": "12"})
    assert (asked[0].body, asked[0].trailers) == (b"up", {"up": "1"})


@pytest.mark.parametrize("hook", ["requestheaders", "request"])
def test_an_answer_sends_nothing(gate, client, origin, dns, hook):
    path = unique()
    hooks = do(**{hook: "flow.response = http.Response.make(201, b'local', {'x-outgate-reason': 'forged'})"})
    got = client.post(f"https://origin.test{path}", content=bytes(100_000), headers=hooks)
    assert (outcome(got), got.text, origin.requests) == ((201, None), "local", [])
    event = gate.wait_for_event(path=path)
    assert (event["verdict"], event["reason"], event["status"]) == ("deny", "addon_answered", 201)
    assert [name for name, _ in seen(gate, path)][-2:] == ["responseheaders", "response"]


@pytest.mark.parametrize("hook", ["responseheaders", "response"])
@pytest.mark.parametrize(("status", "body"), [(451, "other"), (204, "")])
def test_a_response_can_be_replaced(client, hook, status, body):
    hooks = do(**{hook: f"flow.response = http.Response.make({status}, b'other')"})
    got = client.get("https://origin.test/bytes/100000", headers=hooks)
    assert (got.status_code, got.text) == (status, body)
    assert client.get("https://origin.test/").text == "hello"


@pytest.mark.parametrize("hook", ["requestheaders", "request", "responseheaders", "response"])
@pytest.mark.parametrize(("code", "result"), [("flow.kill()", (403, "addon_refused")), ("1 / 0", FAILED)])
def test_a_hook_that_kills_or_raises_is_a_denial(gate, client, origin, hook, code, result):
    path = unique()
    got = client.get(f"https://origin.test{path}", headers=do(**{hook: code}))
    assert outcome(got) == result and "hello" not in got.text and "Zero" not in got.text
    assert len(origin.requests) == hook.startswith("response")
    gate.wait_for_event(path=path, verdict="deny", reason=result[1])
    wait_for(lambda: seen(gate, path)[-1][0] == "error", "the error hook")
    if result == FAILED:
        gate.wait_for_stderr(f"first.py failed in `{hook}` at line")


@pytest.mark.parametrize(
    "hooks",
    [
        do(request=r"flow.request.headers['a'] = 'b\r\nHost: canary.test'"),
        do(request="flow.request.path = '/a HTTP/1.1'"),
        do(request="flow.request.method = 'GET /'"),
        do(request="flow.request.data.content = 'text'"),
        do(request=f"flow.request.content = bytes({CAP + 1})"),
        do(request="flow.response = 'no'"),
        do(request="flow.response = http.Response.make(101)"),
        do(request="ctx.master.shutdown()"),
        do(request="raise SystemExit"),
        do(response=r"flow.response.reason = 'OK\r\nA: b'"),
        do(response=r"flow.response.headers['a'] = 'b\nc: d'"),
        do(response="flow.response.status_code = 100"),
        do(response="flow.response = None"),
    ],
    ids=lambda hooks: next(iter(hooks.values())),
)
def test_an_invalid_message_is_a_denial(gate, origin, hooks):
    with client_of(gate) as client:
        assert outcome(client.get("https://origin.test/", headers=hooks)) == FAILED
    assert len(origin.requests) == ("x-do-response" in hooks)


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_what_an_addon_leaves_is_judged(gate, client, origin, canary, dns, scheme):
    def get(code, url="origin.test/echo"):
        return outcome(client.get(f"{scheme}://{url}", headers=do(request=code)))

    assert get("flow.request.host = 'canary.test'") == (403, "host_not_allowed")
    assert get("flow.request.port = 8080") == (403, "port_not_allowed")
    assert get("flow.request.host_header = 'canary.test'") == (403, "host_mismatch")
    assert get("flow.request.path = '/other'", "dual.test/echo") == (403, "request_not_allowed")
    assert get("flow.request.method = 'PUT'", "dual.test/echo") == (403, "request_not_allowed")
    assert "canary.test" not in dns.names and not origin.requests
    canary.assert_untouched()
    assert get("flow.request.host = 'dual.test'") == (200, None)
    assert origin.requests[0].header("host") == "dual.test"
    event = gate.events(kind="request", verdict="allow")[-1]
    assert (event["host"], event["requested_host"].partition(":")[0]) == ("dual.test", "origin.test")


@pytest.mark.parametrize("place", ["headers['a']", "query['a']", "text"])
def test_the_leak_guard_searches_what_an_addon_adds(client, origin, place):
    code = f"flow.request.{place} = {SECRET[:9]!r} + {SECRET[9:]!r}"
    assert outcome(client.post("https://origin.test/", headers=do(request=code))) == (403, "secret_leak")
    assert SECRET not in repr([(each.target, each.headers, each.body) for each in origin.requests])


def test_a_redirect_that_an_addon_writes_is_judged(client):
    code = "flow.response.headers['location'] = 'http://169.254.77.7/'"
    assert client.get("https://origin.test/redirect?to=/").status_code == 302
    got = client.get("https://origin.test/redirect?to=/", headers=do(response=code))
    assert outcome(got) == (403, "redirect_blocked")


def test_an_addon_sees_no_secret_and_no_proxy_token(gate, lab, origin):
    echo = echo_origin(lab, "api.test")
    policy = "version: 1\nallow: [origin.test, {host: api.test, secret: TOKEN}]"
    session = gate.api("POST", "/v1/sessions", json={"policy": policy}).json()
    path, note = unique(), do(request="flow.metadata['environ'] = dict(os.environ)")
    with client_of(gate, session["proxy_url"]) as client:
        assert "*" * len(SECRET) in client.get("https://api.test/plain", headers=note).text
        assert client.get(f"http://origin.test{path}").text == "hello"
    assert echo.requests[0].header("authorization") == f"Bearer {SECRET}"
    assert "*" * len(SECRET) in dict(seen(gate, "/plain"))["response"]
    assert session["id"] in seen(gate, path)[0][1]
    everything = repr(seen(gate, "/plain") + seen(gate, path))
    assert SECRET not in everything and "proxy-authorization" not in everything.lower()


def test_a_body_past_the_cap_fails_closed(client, origin):
    assert client.post("https://origin.test/echo", content=bytes(CAP)).content == bytes(CAP)
    assert client.post("https://origin.test/echo", content=bytes(CAP + 1)).status_code == 413
    assert len(origin.requests) == 1
    for query in ("", "?chunked=1"):
        got = client.get(f"https://origin.test/bytes/{CAP + 1}{query}")
        assert got.status_code == 502 and f"{CAP} bytes" in got.json()["detail"]


def test_the_cap_counts_decoded_bytes(client, origin):
    def post(size):
        headers = {"content-encoding": "gzip"}
        return outcome(
            client.post("https://origin.test/", content=gzip.compress(bytes(size)), headers=headers)
        )

    assert (post(CAP), post(CAP + 1), len(origin.requests)) == ((200, None), FAILED, 1)


def zstd_with_a_large_window(data):
    options = {encoding.zstd.CompressionParameter.window_log: 25}
    compressor = encoding.zstd.ZstdCompressor(options=options)
    return compressor.compress(data) + compressor.flush()


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("gzip", zlib.compress),
        ("DeflateRaw", lambda data: zlib.compress(data, wbits=-15)),
        ("deflate", lambda data: b"\x08\0\0\xff\xff" + zlib.compress(data, wbits=-15)),
        ("br", encoding.encode_brotli),
        ("zstd", zstd_with_a_large_window),
        ("zstd", lambda data: encoding.encode_zstd(b"") * 1000 + encoding.encode_zstd(data[:1])),
    ],
)
def test_a_bomb_in_any_form_that_mitmproxy_decodes_reaches_no_hook(gate, origin, coding, compress):
    def post(body):
        headers = {"content-encoding": coding} | do(request="flow.response = http.Response.make(201)")
        return outcome(client.post("https://origin.test/", content=body, headers=headers))

    assert encoding.decode(bomb := compress(bytes(CAP + 1)), coding)
    with client_of(gate) as client:
        assert (post(encoding.encode(bytes(CAP // 2), coding)), post(bomb)) == ((201, None), FAILED)


def test_a_peer_cannot_remove_an_addons_header_by_naming_it_in_connection(gate, raw_origin):
    reply = b"HTTP/1.1 200 OK\r\nConnection: X-Down, X-Hop\r\nX-Hop: 1\r\nContent-Length: 0\r\n\r\n"
    port = raw_origin(answering(reply, asked := [])).port
    lines = (
        *("Connection: keep-alive, X-Up, X-Hop", "X-Up: 1", "X-Hop: 1"),
        "X-Do-Request: flow.request.headers['X-Up'] = '1'",
        "X-Do-Response: flow.response.headers['X-Down'] = '1'",
    )
    with tunnel(gate, "raw.test", port) as sock:
        got = ask(sock, request("GET", "/", *lines, host=f"raw.test:{port}"))
    assert (asked[0].headers.get("x-up"), asked[0].headers.get("x-hop")) == ("1", None)
    assert (got.headers.get("x-down"), got.headers.get("x-hop")) == ("1", None)


def test_stream_true_is_honoured_and_the_later_hook_can_still_refuse(client, origin):
    streams = do(requestheaders="flow.request.stream = True", responseheaders="flow.response.stream = True")
    large = content(10 * CAP)
    assert client.post("https://origin.test/echo", content=large, headers=streams).content == large
    with client.stream("GET", "https://origin.test/sse", headers=streams) as events:
        assert next(events.iter_raw()) == b"data: first\n\n"
    got = client.post("https://origin.test/echo", content=b"x", headers=streams | do(request="flow.kill()"))
    assert (outcome(got), len(origin.requests)) == ((403, "addon_refused"), 2)


def test_a_stream_function_rewrites_the_body(client):
    assert (
        client.get(
            "https://origin.test/", headers=do(responseheaders="flow.response.stream = bytes.upper")
        ).text
        == "HELLO"
    )


def test_a_websocket_passes_addons_that_read_bodies(gate):
    with connect("ws://origin.test/ws", proxy=gate.proxy_url) as socket:
        socket.send("ping")
        assert socket.recv() == "ping"


def test_the_error_hook_learns_of_a_policy_denial(gate, client):
    path = unique()
    assert outcome(client.get(f"https://dual.test{path}")) == (403, "request_not_allowed")
    state = wait_for(lambda: dict(seen(gate, path)).get("error"), "the error hook")
    assert "outgate: request_not_allowed" in state


def test_a_log_line_stays_one_line_and_is_redacted(gate, client):
    code = (
        rf"logging.info('one\noutgate: forged \x1b[2J ' + {SECRET[:9]!r} + {SECRET[9:]!r} + ' end-of-line')"
    )
    client.get("https://origin.test/", headers=do(request=code))
    gate.wait_for_stderr("end-of-line")
    assert "outgate: addon: one\n    outgate: forged \\x1b[2J" in gate.stderr and SECRET not in gate.stderr


def test_a_process_that_dies_is_replaced(gate, origin):
    with client_of(gate) as client:
        assert outcome(client.get("https://origin.test/", headers=do(request="os._exit(1)"))) == FAILED
        assert not origin.requests
        assert client.get("https://origin.test/").text == "hello"


def test_a_hook_that_hangs_or_blocks_is_a_denial_and_the_gateway_goes_on(lab, origin, tmp_path):
    config = Config(addons=(addon(tmp_path, FIRST),))
    with embedded_gateway(lab, POLICY, Timeouts(addon=2), config=config) as gate, client_of(gate) as client:
        assert outcome(client.get("http://origin.test/hang")) == FAILED
        assert "restarted" not in gate.stderr
        # The regular expression holds Python's interpreter lock, so a thread would not contain it.
        code = (
            "X-Do-Request: Path(__file__).with_name('in').touch(); __import__('re').match('(a+)+b', 'a' * 99)"
        )
        with tunnel(gate, "origin.test", 80) as sock:
            sock.sendall(request("GET", "/", code, host="origin.test"))
            wait_for((tmp_path / "in").exists, "the hook to block")
            assert gate.api("GET", "/v1/sessions").status_code == 200
            assert ask(sock, b"").reason == "addon_failed"
        assert not origin.requests
        assert client.get("http://origin.test/").text == "hello"


HEADERS_ONLY = """
    def requestheaders(flow): flow.request.headers["x-up"] = "1"
    async def responseheaders(flow): flow.response.headers["x-down"] = "1"
"""


@pytest.mark.needs("git")
def test_everything_streams_under_a_header_only_addon(lab, origin, git_origin, tmp_path):
    config = Config(addons=(addon(tmp_path, HEADERS_ONLY),))
    with (
        embedded_gateway(lab, POLICY, config=config, caps=Caps(addon_body=1)) as gate,
        client_of(gate) as client,
    ):
        with client.stream("GET", "https://origin.test/sse") as events:
            assert (events.headers["x-down"], next(events.iter_raw())) == ("1", b"data: first\n\n")
        assert client.get("https://origin.test/bytes/40000000").content == content(40_000_000)
        with connect("ws://origin.test/ws", proxy=gate.proxy_url) as socket:
            socket.send("ping")
            assert (socket.recv(), socket.response.headers["x-down"]) == ("ping", "1")
        git_origin.create("work.git")
        script = """git clone -q https://git.test/work.git && cd work && head -c 3000000 /dev/urandom > big &&
            git add big && git -c user.name=a -c user.email=a@a.test commit -qm big &&
            git push -q origin HEAD:new"""
        done = gate.run("sh", "-c", script)
        assert done.returncode == 0, done.stderr
    assert {each.header("x-up") for each in (*origin.requests, *git_origin.requests)} == {"1"}
