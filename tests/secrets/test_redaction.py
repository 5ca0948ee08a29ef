"""Known values and token formats are in no event, record, refusal or log line, and leave in no name."""

import base64
import json
import logging
import socket
import ssl
import threading

import dns.message
import dns.query
import dns.rcode
import pytest

from outgate.audit.events import Kind
from outgate.audit.journal.writer import Journal
from outgate.audit.recorder import Recorder
from outgate.secrets.leaks.guard import LeakGuard
from outgate.secrets.leaks.redaction import Redactor, redacted_log
from tests.lab import addresses
from tests.lab.proxy_client import ask, head, read_reply
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE, wait_for

VALUE = "Zq9Lm7Xw7Rv2Ke8Pd3Yt5Bg1"
ODD = "Hs2Nc6Yt?Bg5JfWd4Kx"
TOKEN = "ghp_" + "aB3dE6gH9" * 4
AWS_KEY = "AKIA" + "QW3RTY7U" * 2
CONFIG = """version: 1
secrets:
  KEY: {env: LAB_KEY, hosts: [api.test]}
  ODD: {env: LAB_ODD, hosts: [api.test]}
  FILED: {file: filed, hosts: [api.test], ttl: 1s}
"""
POLICY = """version: 1
allow:
  - origin.test
  - "*.origin.test"
  - {host: dual.test, approval: always}
  - {host: raw.test, ports: ["1024-65535"]}
"""
HEX = VALUE.encode().hex()
NAMES = {
    "plain": VALUE,
    "upper case": VALUE.upper(),
    "over labels": f"{VALUE[:7]}.{VALUE[7:15]}-{VALUE[15:]}",
    "hex": f"x{HEX[:20]}.{HEX[20:]}",
    "base32": base64.b32encode(b"k=" + VALUE.encode()).decode().rstrip("="),
}


@pytest.fixture(scope="module")
def gate(shared_lab, tmp_path_factory):
    directory = tmp_path_factory.mktemp("redaction")
    (directory / "config.yaml").write_text(CONFIG)
    (directory / "filed").write_text("the-first-of-its-values")
    (directory / "filed").chmod(0o600)
    env = {"LAB_KEY": VALUE, "LAB_ODD": ODD}
    running = shared_lab.gateway(POLICY, "--config", directory / "config.yaml", env=env)
    running.directory = directory
    yield running
    running.stop()


def session(gate, extra="", **options):
    made = gate.api("POST", "/v1/sessions", json={"policy": POLICY + extra, **options}).json()
    return made["id"], f"Proxy-Authorization: Bearer {made['token']}"


def assert_clean(*things):
    """Not even a start of a credential is left, as a cut before the redaction would leave."""
    text = repr(things).lower()
    assert not [one for one in (VALUE, ODD, HEX, TOKEN, AWS_KEY) if one[:8].lower() in text]


def redirecting(location):
    def serve(sock):
        read_head(sock)
        sock.sendall(f"HTTP/1.1 302 X\r\nLocation: {location}\r\nContent-Length: 0\r\n\r\n".encode())

    return serve


def query(gate, name):
    asked = dns.message.make_query(name, "A")
    return dns.query.udp(asked, str(gate.dns.address), DEADLINE, gate.dns.port).rcode()


@pytest.mark.parametrize("kind", [Kind.CELL, Kind.POLICY, Kind.SECRET, Kind.FINDING])
def test_every_field_is_redacted_at_any_depth_and_before_it_is_cut(tmp_path, kind):
    guard, journal = LeakGuard(), Journal(tmp_path)
    recorder = Recorder(journal, bytes(32), redact=Redactor(guard).redact)
    recorder.note(kind, None, {"detail": f"before {VALUE[::-1]}"})
    guard.add("KEY", VALUE)
    guard.add("LATER", VALUE[::-1])
    fields = {"refs": [f"a/{VALUE}"], "facts": {TOKEN: {"b": (HEX,)}}, "path": "/" * 2035 + VALUE + "/" * 99}
    recorder.note(kind, None, {**fields, "detail": f"before {VALUE[::-1]}"})
    journal.close()
    lines = [json.loads(line) for path in tmp_path.rglob("*.jsonl") for line in path.read_text().splitlines()]
    first, second = (line for line in lines if line["kind"] == kind)
    assert (first["detail"], second["detail"]) == (f"before {VALUE[::-1]}", "before [redacted:LATER]")
    assert second["refs"] == ["a/[redacted:KEY]"]
    assert second["facts"] == {"[redacted:github_token]": {"b": ["[redacted:KEY]"]}}
    assert_clean(second)


def test_traffic_that_may_leak_is_still_redacted(gate, origin, raw_origin):
    redirect = redirecting("http://origin.test/next")
    id, credentials = session(gate, "leaks: {known: off, patterns: off}", labels={"job": TOKEN})
    long = "/" + "a" * 985  # `redirected_from` is cut at 1,024 characters
    for path in (f"/{VALUE}/{TOKEN}/end", f"/{ODD}", f"{long}/{VALUE}"):
        assert ask(gate, head("GET", f"http://origin.test{path}", credentials)).status == 200
    assert origin.requests[0].target == f"/{VALUE}/{TOKEN}/end"
    ask(gate, head("GET", f"http://raw.test:{raw_origin(redirect).port}{long}/{VALUE}", credentials))
    ask(gate, head("GET", "http://origin.test/next", credentials))
    assert "a/[redacted:KEY]" in gate.wait_for_event(kind="end", session=id, path="/next")["redirected_from"]
    assert gate.events(kind="end", path="/[redacted:KEY]/[redacted:github_token]/end")
    assert gate.events(session=id, action="created")[0]["labels"] == {"job": "[redacted:github_token]"}
    assert_clean(gate.events(session=id))


def test_a_refusal_and_its_summary_are_redacted(gate):
    id, credentials = session(gate, "leaks: {known: off}")
    replies = [ask(gate, head("GET", f"http://{VALUE}.canary.test/{TOKEN}", credentials)) for _ in range(12)]
    problem = json.loads(replies[0].body)
    assert (problem["host"], problem["path"]) == ("[redacted:KEY].canary.test", "/[redacted:github_token]")
    assert_clean([one.body for one in replies], gate.events(session=id), gate.api("GET", "/metrics").text)


def test_an_approval_is_redacted(gate):
    id, credentials = session(gate, "leaks: {known: off}")
    body = json.dumps({"k" * 90 + VALUE: 1}).encode()
    headers = credentials, f"X-Outgate-Intent: {'i' * 490}{VALUE}", f"Content-Length: {len(body)}"
    with gate.connect() as sock:
        sock.sendall(head("POST", f"http://dual.test/{VALUE}?{TOKEN}=1", *headers) + body)
        (approval,) = wait_for(lambda: gate.api("GET", "/v1/approvals").json()["approvals"], "the approval")
    assert (approval["path"], approval["query_fields"]) == ("/[redacted:KEY]", ["[redacted:github_token]"])
    assert "iiii[redacted:" in repr(approval) and "kkkk[redacted" in repr(approval)
    gate.wait_for_event(kind="approval", session=id, action="withdrawn")
    assert_clean(approval, gate.events(session=id), gate.stderr)


def test_the_log_is_redacted_from_any_thread(caplog):
    def fail():
        try:
            raise ValueError(VALUE)
        except ValueError:
            logging.getLogger("outgate").exception("It failed at %s.", TOKEN)

    guard = LeakGuard()
    with redacted_log(guard):
        guard.add("KEY", VALUE)
        thread = threading.Thread(target=fail)
        thread.start()
        thread.join()
    assert "It failed at [redacted:github_token]." in caplog.text
    assert "ValueError: [redacted:KEY]" in caplog.text
    assert_clean(caplog.text)


@pytest.mark.parametrize("form", NAMES)
def test_a_known_value_leaves_in_no_dns_query(gate, dns, form):
    domain = f"{list(NAMES).index(form)}.origin.test"  # so that no answer is cached
    name, near = f"{NAMES[form]}.{domain}", f"{NAMES[form][:-3]}.{domain}"
    dns.set(near.lower(), addresses.ORIGIN)
    assert [query(gate, one) for one in (name, near)] == [3, 0]
    assert set(dns.names) == {near.lower()}
    assert "[redacted:KEY]" in gate.events(kind="dns", reason="secret_leak")[-1]["host"]
    assert gate.wait_for_event(kind="finding", finding="secret_leak", session="default", severity="high")


def test_a_name_is_refused_once_a_rotated_file_makes_it_a_secret(gate, dns):
    name = "the2ndvalue4filed.origin.test"
    dns.set(name, addresses.ORIGIN)
    assert [query(gate, name) for _ in range(3)] == [0] * 3
    (gate.directory / "filed").write_text("the2ndvalue4filed")

    def refused():
        query(gate, "canary.test")  # takes the whole way, which reads the file once its TTL has passed
        return query(gate, name) == 3

    wait_for(refused, "the name to be refused")
    assert gate.events(kind="dns", reason="secret_leak", host="[redacted:FILED].origin.test")


def test_a_token_in_a_name_follows_the_policys_patterns(gate, dns):
    name = f"{AWS_KEY}.origin.test"
    dns.set(name.lower(), addresses.ORIGIN)
    assert query(gate, name) == 0
    assert gate.events(kind="dns", verdict="allow", host="[redacted:aws_access_key].origin.test")
    gate.wait_for_event(kind="finding", finding="secret_leak", session="default", severity="medium")
    _, credentials = session(gate, "leaks: {patterns: block}")
    reply = ask(gate, head("CONNECT", f"{TOKEN}.origin.test:443", credentials))
    assert reply.headers["x-outgate-reason"] == "secret_leak"


@pytest.mark.parametrize(
    "request_line",
    [("CONNECT", "{}.origin.test:443"), ("GET", "http://{}.origin.test/")],
)
def test_the_dialer_looks_up_no_known_value(gate, dns, request_line):
    method, target = request_line
    id, credentials = session(gate)
    for label, reason in ((HEX, "secret_leak"), (HEX[:-2], None)):
        dns.set(f"{label}.origin.test", addresses.ORIGIN)
        with gate.connect() as sock:
            sock.sendall(head(method, target.format(label), credentials))
            assert read_reply(sock).headers.get("x-outgate-reason") == reason
    assert not [name for name in dns.names if HEX in name]
    gate.wait_for_event(kind="finding", finding="secret_leak", session=id)


def test_a_redirect_has_no_known_value_looked_up(gate, dns, raw_origin):
    for label, reason in ((HEX, "secret_leak"), (HEX[:-4], None)):
        dns.set(f"{label}.origin.test", addresses.ORIGIN)
        port = raw_origin(redirecting(f"http://{label}.origin.test/")).port
        assert ask(gate, head("GET", f"http://raw.test:{port}/")).headers.get("x-outgate-reason") == reason
    assert set(dns.names) - {"raw.test"} == {f"{HEX[:-4]}.origin.test"}


def test_a_known_value_in_a_socks_request_is_refused(gate, dns):
    name = f"{VALUE}.origin.test".encode()
    with gate.connect() as sock:
        sock.sendall(b"\5\1\0")
        assert sock.recv(2) == b"\5\0"
        sock.sendall(b"\5\1\0\3" + bytes([len(name)]) + name + (443).to_bytes(2))
        assert sock.recv(2, socket.MSG_WAITALL) == b"\5\2"
    assert gate.events(kind="connect", via="socks5", reason="secret_leak")
    assert not dns.names


@pytest.mark.parametrize(("name", "reason"), [(VALUE, "secret_leak"), (VALUE[:-1], "host_mismatch")])
def test_a_known_value_in_the_server_name_is_a_leak(gate, name, reason):
    id, credentials = session(gate)
    with gate.connect() as sock, pytest.raises(ssl.SSLError):
        sock.sendall(head("CONNECT", "origin.test:443", credentials))
        read_reply(sock)
        ssl.create_default_context().wrap_socket(sock, server_hostname=f"{name}.test")
    assert gate.events(kind="connect", session=id, reason=reason)


@pytest.mark.needs("curl")
def test_a_cell_leaks_no_known_value_by_name_and_its_summary_shows_none(cell, dns):
    dns.set("fine.origin.test", addresses.ORIGIN)
    script = f"curl -s http://{NAMES['base32']}.origin.test/; curl -s http://fine.origin.test/"
    flags = ["--secret", "KEY=api.test"]
    done = cell("sh", "-c", script, allow=["*.origin.test"], flags=flags, env={"KEY": VALUE})
    assert set(dns.names) == {"fine.origin.test"}
    assert done.events(kind="dns", reason="secret_leak") and done.events(finding="secret_leak")
    assert "[redacted:KEY]" in done.stderr
    assert NAMES["base32"].lower()[8:24] not in repr((done.stdout, done.stderr, done.result, done.events()))
