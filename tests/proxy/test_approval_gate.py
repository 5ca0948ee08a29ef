"""While a request waits for a person nothing leaves, and afterwards exactly what they were shown."""

import asyncio
import hashlib
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor

import pytest
from dns import message, query, rcode

from outgate.base.capacity import Caps
from outgate.gateway.reload import PolicyReloader
from outgate.policy.decision import refusal
from outgate.policy.loader import parse_policy
from outgate.policy.model import Reason
from outgate.proxy import approval_gate
from outgate.proxy.timeouts import Timeouts
from outgate.sessions.approvals.records import Scope
from outgate.sessions.approvals.voting import Approver
from tests.lab import addresses as at
from tests.lab.cell_networks import captured_cell
from tests.lab.embedded import embedded_gateway
from tests.lab.http1_peer import answering, chunk, read_message, request, reset, tunnel
from tests.lab.http2_peer import http2_client
from tests.lab.pages import content
from tests.lab.proxy_client import ask, connected, head, read_reply, read_rest, refused
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE, wait_for

POLICY = """
version: 1
unlisted: ask
approval: {timeout: 10m}
allow:
  - origin.test
  - {host: origin.test, methods: [POST], approval: always}
  - {host: raw.test, ports: ["1-65535"], approval: always}
  - {host: port.test, ports: ["1-65535"], handling: raw, approval: always}
deny: [denied.test]
"""
SOCKS = b"\x05\x01\x00" + b"\x05\x01\x00\x03\x09port.test\x00\x50"


@pytest.fixture
def gate(lab, monkeypatch):
    monkeypatch.setattr(
        PolicyReloader, "run", lambda _: asyncio.Event().wait()
    )  # it would undo `replace_policy`
    lab.dns.set("port.test", at.CANARY)
    with embedded_gateway(lab, POLICY) as running:
        yield running
    assert "Traceback" not in running.stderr, running.stderr


def on_loop(gate, coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, gate.call(asyncio.get_running_loop)).result(DEADLINE)


def all_pending(gate):
    return on_loop(gate, gate.inner.approvals.voting.waiting())


def pending(gate):
    (one,) = wait_for(lambda: all_pending(gate), lambda: f"a question among {gate.events()}\n{gate.stderr}")
    return one


def vote(gate, approve=True, **terms):
    question = pending(gate)
    on_loop(
        gate, gate.inner.approvals.voting.vote(question.id, Approver("ada", True), approve=approve, **terms)
    )
    return question


def replace_policy(gate, text):
    gate.call(gate.inner.default.replace_policy, parse_policy(text, "new"))


def sent(gate, data):
    sock = gate.connect()
    sock.sendall(data)
    return sock


def post(target, body, *headers):
    return head("POST", target, f"Content-Length: {len(body)}", *headers) + body


def echo(sock):
    while data := sock.recv(100):
        sock.sendall(data)


@pytest.mark.needs("curl")
@pytest.mark.parametrize("version", ["--http1.1", "--http2"])
@pytest.mark.parametrize("size", [10, 5_000_000])
def test_the_bytes_that_leave_are_those_digested(gate, origin, tmp_path, version, size):
    (body := tmp_path / "body").write_bytes(content(size))
    curl = ["curl", "-fsS", version, "-x", gate.proxy_url, "--cacert", gate.ca_path, "-o", tmp_path / "out"]
    curl += ["--data-binary", f"@{body}", "-H", "X-Outgate-Intent: tidy up", "https://origin.test/echo?a=b"]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(gate.run, *curl)
        question = pending(gate)
        assert not origin.connections
        vote(gate)
        assert running.result().returncode == 0, running.result().stderr
    (seen,) = origin.requests
    assert bytes(seen.body) == content(size) == (tmp_path / "out").read_bytes()
    assert (question.body_size, question.body_sha256) == (size, hashlib.sha256(seen.body).hexdigest())
    assert (question.method, question.path, question.intent) == ("POST", "/echo", "tidy up")
    assert "tidy up" not in repr(seen.headers) + repr(gate.events(kind="request"))
    asked, allowed = gate.events(kind="request")
    assert (asked["verdict"], asked["id"]) == ("ask", question.id)
    assert (allowed["verdict"], allowed["approval"]) == ("allow", question.id)


def test_a_held_body_gets_one_100_continue_and_loses_its_trailers(gate, raw_origin):
    seen = []
    with tunnel(gate, "raw.test", raw_origin(answering(seen=seen)).port) as sock:
        sock.sendall(request("POST", "/", "Transfer-Encoding: chunked", "Expect: 100-continue"))
        assert read_message(sock, body=False).status == 100
        sock.sendall(chunk(b'{"to": "x",') + chunk(b'"sum": 1}') + b"0\r\nX-Loot: 1\r\n\r\n" + request())
        assert vote(gate).body_fields == ("to", "sum")
        assert read_message(sock).status == 200
        assert vote(gate, approve=False).method == "GET"  # the one behind it is asked about by itself
        assert read_message(sock).status == 403
    assert [(one.body, one.trailers) for one in seen] == [(b'{"to": "x","sum": 1}', {})]


@pytest.mark.parametrize("disguise", [("/", b"", "X-HTTP-Method-Override: PUT"), ("/?_method=put", b"")])
def test_the_approver_sees_a_method_in_disguise(gate, disguise):
    with sent(gate, post("http://origin.test" + disguise[0], *disguise[1:])):
        assert pending(gate).facts == {"method_override": "PUT"}


def test_a_standing_approval_covers_no_other_query_in_a_header(gate):
    def overridden(query):
        return sent(gate, post("http://origin.test/", b"", f"X-Original-URL: /x?{query}"))

    with overridden("do=read") as sock:
        assert vote(gate, scope=Scope.SESSION).query_fields == ("do",)
        assert read_reply(sock).status == 200
    with overridden("do=read") as sock:
        assert read_reply(sock).status == 200
    with overridden("do=wipe"):
        pending(gate)


@pytest.mark.parametrize("handling", ["inspect", "tunnel"])
def test_granting_the_host_releases_what_waits(gate, handling):
    start = f"version: 1\nunlisted: ask\nhandling: {handling}\napproval: {{timeout: 10m}}\n"
    replace_policy(gate, start)
    opening = (
        head("GET", "http://origin.test/") if handling == "inspect" else head("CONNECT", "origin.test:443")
    )
    with sent(gate, opening) as sock:
        question = pending(gate)
        replace_policy(gate, start + "allow: [origin.test]")
        assert read_reply(sock).status == 200
    assert "policy changed" in gate.wait_for_event(action="withdrawn", approval=question.id)["detail"]
    assert not [event for event in gate.events(verdict="allow") if event.get("approval")]


def test_a_change_that_still_asks_releases_nothing(gate, origin):
    with sent(gate, post("http://origin.test/", b"")) as sock:
        pending(gate)
        replace_policy(gate, POLICY.replace("10m", "9m"))
        vote(gate, approve=False)
        refused(gate, read_reply(sock), "approval_denied")
    assert not origin.connections


def test_a_name_under_a_wildcard_that_always_asks_is_looked_up_only_once_approved(gate, dns):
    def resolve():
        asked = message.make_query("dual.test", "A")
        return query.udp(asked, str(gate.dns.address), DEADLINE, gate.dns.port).rcode()

    replace_policy(gate, "version: 1\napproval: {timeout: 10m}\nallow: [{host: '*', approval: always}]")
    assert resolve() == rcode.NXDOMAIN
    with tunnel(gate, "dual.test", 443, tls=True) as sock:
        sock.sendall(request(host="dual.test"))
        pending(gate)
        assert not dns.queries
        vote(gate, scope=Scope.SESSION)
        assert read_message(sock).body == b"hello"
    assert resolve() == rcode.NOERROR


def test_an_irreversible_request_is_never_sent_twice(gate, raw_origin):
    seen = []

    def acts_and_hangs_up(sock):
        while b"DELETE" not in (line := read_head(sock)) and line:
            sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")
        seen.append(line)

    port = raw_origin(acts_and_hangs_up).port
    rule = f"host: raw.test, ports: [{port}]"
    rules = f"allow: [{{{rule}}}, {{{rule}, methods: [DELETE], approval: always, reversible: false}}]"
    replace_policy(gate, "version: 1\napproval: {timeout: 10m}\n" + rules)
    with tunnel(gate, "raw.test", port) as sock:
        sock.sendall(request())
        assert read_message(sock, body=False).status == 204
        sock.sendall(request("DELETE"))
        id = vote(gate).id
        on_loop(gate, gate.inner.approvals.voting.vote(id, Approver("bo", True), approve=True))
        assert read_message(sock).status == 502
    assert sum(b"DELETE" in line for line in seen) == 1


@pytest.mark.parametrize("tls", [False, True])
def test_an_unlisted_name_is_looked_up_only_once_approved(gate, dns, origin, tls):
    with tunnel(gate, "dual.test", 443 if tls else 80, tls=tls) as sock:
        sock.sendall(request(host="dual.test"))
        vote(gate, approve=False)
        assert read_message(sock).headers["x-outgate-reason"] == "approval_denied"
        sock.sendall(request(host="dual.test"))
        assert pending(gate).causes == ("unlisted",)
        assert not dns.queries and not origin.connections
        vote(gate)
        assert read_message(sock).body == b"hello"


def test_another_protocol_to_an_unlisted_name_is_refused_unseen(gate, dns, canary):
    with connected(gate, "canary.test:22") as sock:
        sock.sendall(b"SSH-2.0-client\r\n")
        assert read_rest(sock) == b""
    gate.wait_for_event(kind="connect", verdict="deny")
    assert not dns.queries
    canary.assert_untouched()


def test_dry_run_asks_before_it_passes_another_protocol(lab, dns, raw_origin):
    port = raw_origin(echo).port
    with (
        embedded_gateway(lab, "version: 1\nunlisted: ask", dry_run=True) as gate,
        connected(gate, f"raw.test:{port}") as sock,
    ):
        sock.sendall(b"\0")
        pending(gate)
        assert not dns.queries
        vote(gate)
        assert sock.recv(1) == b"\0"


def test_no_approval_opens_a_guarded_address_or_a_denied_name(gate, private_canary):
    with sent(gate, head("GET", "http://private.test/")) as sock:
        vote(gate)
        refused(gate, read_reply(sock), "private_address")
    private_canary.assert_untouched()
    refused(gate, ask(gate, head("GET", "http://denied.test/")), "denied_by_rule")
    assert len(gate.events(verdict="ask")) == 1


def test_the_resolver_answers_an_unlisted_name_while_its_approval_stands(gate, dns):
    def resolve(name):
        return query.udp(message.make_query(name, "A"), str(gate.dns.address), DEADLINE, gate.dns.port)

    assert resolve("dual.test").rcode() == rcode.NXDOMAIN
    assert not dns.queries
    for scope, code in ((Scope.ONCE, rcode.NXDOMAIN), (Scope.SESSION, rcode.NOERROR)):
        with sent(gate, head("GET", "http://dual.test/")) as sock:
            vote(gate, scope=scope)
            assert read_reply(sock).status == 200
        assert resolve("dual.test").rcode() == code
    assert resolve("dual.test").answer[0][0].address == at.ORIGIN
    assert resolve("sub.dual.test").rcode() == rcode.NXDOMAIN
    replace_policy(gate, "version: 1")
    assert resolve("dual.test").rcode() == rcode.NXDOMAIN


@pytest.mark.parametrize("host", ["canary.test", "raw.test", "port.test"])
def test_a_redirect_to_a_host_that_would_ask_is_not_looked_up(gate, dns, host):
    assert ask(gate, head("GET", f"http://origin.test/redirect?to=http://{host}/")).status == 302
    assert set(dns.names) == {"origin.test"}


def half_close(sock):
    sock.shutdown(socket.SHUT_WR)


OPENINGS = {
    "request": post("http://canary.test/", b"loot"),
    "pipeline": head("GET", "http://canary.test/") * 2500,  # more than the gateway reads ahead
    "connect": head("CONNECT", "port.test:80") + b"early",
    "socks": SOCKS,
}


@pytest.mark.parametrize(
    ("opening", "leave"),
    [(name, leave) for name in ("request", "connect", "socks") for leave in (half_close, reset)]
    + [("pipeline", reset)],
)
def test_a_client_that_leaves_is_a_denial(gate, dns, canary, opening, leave):
    with sent(gate, OPENINGS[opening]) as sock:
        question = pending(gate)
        leave(sock)
        gate.wait_for_event(verdict="deny", reason="approval_denied", approval=question.id)
    gate.wait_for_event(kind="approval", action="withdrawn")
    assert not dns.queries
    canary.assert_untouched()


def test_an_approval_that_comes_after_the_client_left_sends_nothing(gate, canary, monkeypatch):
    monkeypatch.setattr(approval_gate, "_LOOK_SECONDS", 3600)
    with sent(gate, OPENINGS["request"]) as sock:
        pending(gate)
        half_close(sock)
        vote(gate)
        refused(gate, read_reply(sock), "approval_denied")
    canary.assert_untouched()


@pytest.mark.parametrize("whole", [False, True], ids=["stream", "connection"])
def test_an_http2_client_that_leaves_is_a_denial(gate, origin, whole):
    with http2_client(gate) as client:
        client.data(id := client.request("POST", "/echo", end=False), content(300_000), end=True)
        question = pending(gate)
        assert client.ask().body == b"hello"  # the other streams go on
        client.sock.close() if whole else client.reset(id)
        gate.wait_for_event(verdict="deny", reason="approval_denied", approval=question.id)
    assert [one.method for one in origin.requests] == ["GET"]


@pytest.mark.needs("ip", "nft", "curl")
def test_in_a_cell(gate, dns, canary):
    with captured_cell(gate, POLICY) as cell, ThreadPoolExecutor() as pool:
        with cell.connect("port.test", 80) as sock:
            question = pending(gate)
            half_close(sock)
            cell.wait_for_event(verdict="deny", reason="approval_denied", approval=question.id)
        cell.wait_for_event(kind="approval", action="withdrawn")
        running = pool.submit(cell.run, "curl", "-sS", "https://dual.test/")
        wait_for(lambda: [one.host for one in all_pending(gate)] == ["dual.test"], "the second question")
        assert not dns.queries
        vote(gate)
        assert running.result().stdout == "hello"
    canary.assert_untouched()


@pytest.mark.parametrize("opening", ["request", "connect"])
@pytest.mark.parametrize(
    ("change", "reason", "status"),
    [
        (lambda gate: replace_policy(gate, POLICY.replace("denied.test", '"*.test"')), "denied_by_rule", 403),
        (lambda gate: gate.call(gate.inner.default.bar, refusal(Reason.NO_SESSION, "")), "no_session", 407),
        (lambda gate: on_loop(gate, gate.inner.drain()), "approval_denied", 403),
    ],
    ids=["denied", "revoked", "drained"],
)
def test_what_ends_the_wait_is_a_denial(gate, dns, opening, change, reason, status):
    with ThreadPoolExecutor() as pool:
        with sent(gate, OPENINGS[opening]) as sock:
            pending(gate)
            changing = pool.submit(change, gate)
            refused(gate, read_reply(sock), reason, status)
        changing.result()
    assert not dns.queries


@pytest.mark.parametrize("more", ["reversible: false", "impact: high", "tools: [search]"])
def test_an_approval_does_not_cover_what_the_policy_asks_for_later(gate, origin, more):
    with sent(gate, post("http://origin.test/", b"{}")) as sock:
        pending(gate)
        replace_policy(gate, POLICY.replace("[POST], approval", f"[POST], {more}, approval"))
        refused(gate, read_reply(sock), "approval_denied")
    assert not origin.connections


def test_an_approved_connection_lasts_while_the_policy_only_asks(gate, dns, raw_origin):
    dns.set("port.test", at.RAW)
    server = raw_origin(echo)
    with sent(gate, head("CONNECT", f"port.test:{server.port}", "X-Outgate-Intent: a query")) as sock:
        assert (pending(gate).method, pending(gate).intent) == (None, "a query")
        assert not dns.queries and not server.connections
        vote(gate)
        assert read_reply(sock).status == 200
        replace_policy(gate, POLICY.replace("10m", "9m"))
        sock.sendall(b"x")
        assert sock.recv(1) == b"x"
        replace_policy(gate, POLICY.replace("denied.test", "port.test"))
        assert read_rest(sock) == b""
    gate.wait_for_event(kind="end", reason="denied_by_rule")


def test_a_tunnel_waits_before_it_is_established(gate, ca):
    replace_policy(gate, "version: 1\nallow: [{host: origin.test, handling: tunnel, approval: always}]")
    with sent(gate, head("CONNECT", "origin.test:443")) as sock:
        vote(gate)
        assert read_reply(sock).status == 200
        context = ssl.create_default_context(cafile=ca.path)
        with context.wrap_socket(sock, server_hostname="origin.test") as tls:
            tls.sendall(request(host="origin.test"))
            assert read_message(tls).body == b"hello"


def test_what_nobody_approved_is_cut_when_the_policy_begins_to_ask(gate, origin):
    with sent(gate, head("GET", "http://origin.test/hold")) as sock:
        wait_for(lambda: origin.requests, "the request")
        replace_policy(gate, "version: 1\nunlisted: ask")
        refused(gate, read_reply(sock), "approval_required")


def test_the_wait_outlasts_the_limit_on_a_decision_but_not_its_own(lab):
    policy = "version: 1\nunlisted: ask\napproval: {timeout: 1s}"
    with embedded_gateway(lab, policy, Timeouts(decision=0.3, silence=0.3, sweep=0.02)) as gate:
        refused(gate, ask(gate, OPENINGS["request"]), "approval_timeout")


def test_a_body_over_the_limit_is_refused_before_it_is_asked_for(lab):
    stated = head("POST", "http://origin.test/", "Content-Length: 1001", "Expect: 100-continue")
    unstated = head("POST", "http://origin.test/", "Transfer-Encoding: chunked") + chunk(bytes(1001))
    with embedded_gateway(lab, "version: 1\nunlisted: ask", caps=Caps(approved_body=1000)) as gate:
        for data in (stated, unstated):
            refused(gate, ask(gate, data), "request_not_allowed", 413)
        with sent(gate, post("http://origin.test/", bytes(1000))):
            assert pending(gate).body_size == 1000


def test_a_sessions_held_bodies_share_a_cap(gate):
    gate.inner._path.spools.room = 4_000_000
    large = post("http://origin.test/", bytes(600_000))
    with sent(gate, large) as first:
        pending(gate)
        refused(gate, ask(gate, large), "rate_limited", 429)
        assert not list(gate.state_dir.glob("tmp*"))
        vote(gate, approve=False)
        assert read_reply(first).status == 403
    with sent(gate, large) as again:
        vote(gate)
        assert read_reply(again).status == 200


def test_a_body_that_never_ends_is_refused(lab):
    with embedded_gateway(lab, POLICY, Timeouts(body=0.1)) as gate:
        refused(gate, ask(gate, OPENINGS["request"][:-1]), "invalid_request", 408)
