"""The pipeline's steps for addons, with stand-ins that use `AddonHooks` directly."""

import gzip

import pytest

from outgate.policy.decision import refusal
from outgate.policy.model import Reason
from outgate.proxy.denial import Refusal
from outgate.proxy.http.filters import ResponseFilter
from outgate.proxy.http.messages import HttpResponse
from outgate.proxy.pipeline import Pipeline
from tests.lab.embedded import embedded_gateway
from tests.lab.http1_peer import answering, ask, chunk, request, tunnel
from tests.lab.http2_peer import http2_client
from tests.lab.pages import content
from tests.lab.waiting import wait_for

POLICY = """
version: 1
allow:
  - origin.test
  - {host: raw.test, ports: ["1-65535"]}
  - {host: tools.test, tools: [search]}
"""


class Hooks:
    """It stands for `Addons` and for the `AddonHooks` of one request at a time."""

    def __init__(self):
        self.ends = []

    def begin(self, ctx):
        self.ctx = ctx
        return self

    async def on_request(self):
        pass

    async def on_response(self, response):
        pass

    def on_end(self, problem):
        self.ends.append(problem and problem.decision.reason)


@pytest.fixture
def hooks():
    return Hooks()


@pytest.fixture
def gate(lab, hooks, monkeypatch):
    build = Pipeline.__init__
    monkeypatch.setattr(Pipeline, "__init__", lambda self, **parts: build(self, **parts | {"addons": hooks}))
    with embedded_gateway(lab, POLICY) as running:
        yield running
        wait_for(lambda: running.inner._path.spools._used == 0, "held bodies to be freed")


def post(body, target="/echo", *headers, host="origin.test"):
    return request("POST", target, f"Content-Length: {len(body)}", *headers, host=host) + body


def test_the_host_that_an_addon_leaves_is_judged_and_dialled(gate, hooks, raw_origin, origin, canary):
    async def on_request():
        hooks.ctx.request.scheme, hooks.ctx.request.authority = b"http", place.encode()
        hooks.ctx.request.set_header(b"host", place)

    hooks.on_request, seen = on_request, []
    with http2_client(gate) as client:
        place = f"raw.test:{raw_origin(answering(seen=seen)).port}"
        assert client.outcome(client.request("GET")).status == 200
        place = "canary.test"
        assert client.outcome(client.request("GET")).status == 403
    assert [(one["host"], one["verdict"]) for one in gate.events(kind="request")] == [
        ("raw.test", "allow"),
        ("canary.test", "deny"),
    ]
    assert len(seen) == 1 and not origin.requests
    canary.assert_untouched()


@pytest.mark.parametrize(
    ("header", "value", "reason"),
    [(b"host", "canary.test", "host_mismatch"), (b"x-note", "a\r\nHost: b", "invalid_request")],
)
def test_an_edited_head_is_checked_like_a_clients(gate, hooks, origin, header, value, reason):
    async def on_request():
        hooks.ctx.request.set_header(header, value)

    hooks.on_request = on_request
    with tunnel(gate, "origin.test", 80) as sock:
        assert ask(sock, post(b"a")).reason == reason
    assert not origin.requests


@pytest.mark.parametrize(("sent", "left"), [(0, 5), (5, 0), (300_000, 7), (7, 300_000)])
def test_an_addon_replaces_both_bodies(gate, hooks, origin, sent, left):
    async def on_request():
        assert (await hooks.ctx.hold_body(1 << 20)).size == sent
        hooks.ctx.replace_body(content(left))

    async def on_response(_):
        assert await hooks.ctx.hold_response(1 << 20) == content(left)
        hooks.ctx.replace_response(content(sent))

    hooks.on_request, hooks.on_response = on_request, on_response
    with tunnel(gate, "origin.test", 80) as sock, http2_client(gate) as client:
        chunked = request("POST", "/echo", "Transfer-Encoding: chunked", host="origin.test")
        for data in (post(content(sent)), chunked + (chunk(content(sent)) if sent else b"") + b"0\r\n\r\n"):
            answer = ask(sock, data)
            assert (answer.status, answer.body) == (200, content(sent))
        client.data(id := client.request("POST", "/echo", end=False), content(sent), end=True)
        assert client.outcome(id).body == content(sent)
    assert [bytes(one.body) for one in origin.requests] == 3 * [content(left)]
    wait_for(lambda: hooks.ends == [None] * 3, "the three ends")
    for end in gate.events(kind="end", method="POST"):
        assert sent < end["bytes_down"] < sent + 1000


def test_a_content_rule_judges_the_body_that_an_addon_leaves(gate, hooks):
    call = b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "%s"}}'

    async def on_request():
        await hooks.ctx.hold_body(1000)
        hooks.ctx.replace_body(call % b"delete")

    hooks.on_request = on_request
    headers = "Content-Type: application/json", f"Content-Length: {len(call % b'search')}"
    with gate.connect() as sock:
        head = request("POST", "http://tools.test/", *headers, host="tools.test")
        assert ask(sock, head + call % b"search").reason == "tool_not_allowed"


def test_an_addon_reads_a_response_as_the_filters_leave_it_and_only_up_to_its_limit(gate, hooks, raw_origin):
    class Hide(ResponseFilter):
        def wants_body(self, response):
            return True

        def body(self, data):
            return data.replace(b"s", b"*")

    async def on_request():
        hooks.ctx.filter_response(Hide())

    async def on_response(_):
        held.append(await hooks.ctx.hold_response(limit))

    hooks.on_request, hooks.on_response, held = on_request, on_response, []
    body = gzip.compress(b"s" * 3_000_000)
    reply = b"HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nContent-Length: %d\r\n\r\n" % len(body) + body
    for limit, status in ((3_000_000, 200), (2_999_999, 502)):  # noqa: B007
        with tunnel(gate, "raw.test", raw_origin(answering(reply)).port) as sock:
            answer = ask(sock, request())
        assert answer.status == status
        assert (answer.body == b"*" * 3_000_000) == (status == 200)
    assert held == [b"*" * 3_000_000]


def test_an_addon_answers_locally(gate, hooks, origin):
    async def on_request():
        response = HttpResponse(200, b"OK", ((b"Content-Length", b"5"),), b"local")
        raise Refusal(refusal(Reason.REQUEST_NOT_ALLOWED, "An addon answered."), response=response)

    hooks.on_request = on_request
    with tunnel(gate, "origin.test", 80) as sock:
        for body in (b"", content(300_000)):
            answer = ask(sock, post(body))
            assert (answer.status, answer.body) == (200, b"local")
    assert not origin.connections


def test_a_redirect_that_an_addon_leaves_is_judged(gate, hooks):
    async def on_response(response):
        response.status = 302
        response.set_header(b"Location", location)

    hooks.on_response = on_response
    for location, reason in (("/next", None), ("http://127.0.0.1:1/", "redirect_blocked")):  # noqa: B007
        with tunnel(gate, "origin.test", 80) as sock:
            assert ask(sock, post(b"a")).reason == reason
