import base64
import json
import socket

import pytest

from outgate.proxy.timeouts import Timeouts
from tests.lab import addresses as at
from tests.lab import middleboxes
from tests.lab.middleboxes import PARENT, PASSWORD, USER
from tests.lab.pages import content
from tests.lab.proxy_client import ask, connected, head, reach, read_exactly, read_reply, read_rest, refused
from tests.lab.raw import read_head

BASIC = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
EVERY_HANDLING = (
    "[origin.test, closed.test, {host: dual.test, handling: tunnel},"
    " {host: raw.test, ports: [22], handling: raw}]"
)
ESTABLISHED = b"HTTP/1.1 200 OK\r\n\r\n"
RAW_RULE = "[{host: dual.test, ports: [7], handling: raw}]"


@pytest.fixture(scope="module")
def squids(shared_lab):
    with (
        middleboxes.squid(shared_lab.world, 3128, "443") as default,
        middleboxes.squid(shared_lab.world, 3129, "22 80 443") as willing,
    ):
        yield default, willing


@pytest.fixture
def default_squid(squids):
    """It refuses CONNECT to any port but 443, as Squid does by default."""
    squids[0].reset()
    return squids[0]


@pytest.fixture
def squid(squids):
    squids[1].reset()
    return squids[1]


@pytest.fixture
def parent(tmp_path):
    def section(url, more="", password=PASSWORD):
        (tmp_path / "password").write_text(password + "\n")
        return f"parent_proxy: {{url: '{url}', user: {USER}, password: {{file: password}}, {more}}}"

    return section


@pytest.fixture
def scripted(raw_origin):
    """The URL of a parent whose every byte the handler writes."""
    return lambda handler, scheme="http": f"{scheme}://{at.RAW}:{raw_origin(handler).port}"


def upstream_error(reply, words, status=502):
    assert (reply.status, reply.headers["x-outgate-reason"]) == (status, "upstream_error"), reply
    assert words in reply.problem["detail"]
    assert PASSWORD not in repr(reply) and BASIC not in repr(reply)


def carries_every_handling(gate):
    for url in ("https://origin.test/", "https://dual.test/", "http://origin.test/"):
        done = gate.run("curl", "-fsS", url)
        assert (done.stdout, done.stderr) == ("hello", ""), url
    with connected(gate, "raw.test:22") as sock:
        assert read_exactly(sock, 8) == b"SSH-2.0-"


@pytest.mark.needs("squid", "curl", "sshd")
def test_squid_is_given_only_checked_addresses(gateway, config_file, parent, squid, origin, sshd):
    gate = gateway(f"version: 1\nallow: {EVERY_HANDLING}", "--config", config_file(parent(squid.url)))
    carries_every_handling(gate)
    for target in (f"{at.ORIGIN}:443", f"{at.ORIGIN}:80", f"{at.RAW}:22"):
        squid.wait_for_line(f"CONNECT {target} 200 {USER}")
    assert ".test" not in str(squid.log)
    assert at.GATEWAY_SIDE not in str([*origin.connections, *sshd.connections])
    assert [request.header("host") for request in origin.requests][-1] == "origin.test"
    upstream_error(reach(gate, "GET", "closed.test"), "could not connect to closed.test:80 (status 503)")
    shown = gate.stderr + json.dumps(gate.events()) + str([one.headers for one in origin.requests])
    assert PASSWORD not in shown and BASIC not in shown


@pytest.mark.needs("squid", "curl")
def test_a_cell_goes_through_the_parent_and_cannot_read_its_password(cell, squid, origin):
    section = f"parent_proxy: {{url: '{squid.url}', user: {USER}, password: {{file: password}}}}"
    directory = cell.directory({"config.yaml": f"version: 1\n{section}", "password": PASSWORD})
    flags = ["--config", directory / "config.yaml", "--workspace", directory]
    done = cell(
        "sh", "-c", "curl -fsS https://origin.test/; cat password", allow=["origin.test"], flags=flags
    )
    assert done.stdout == "hello", done.stderr
    squid.wait_for_line(f"CONNECT {at.ORIGIN}:443 200 {USER}")


@pytest.mark.needs("ssh", "sshd", "curl")
def test_ssh_as_a_socks_parent(lab, gate_with, origin, sshd):
    with middleboxes.ssh_socks(lab.world, sshd, 1080) as url:
        gate = gate_with(f"parent_proxy: {url}", EVERY_HANDLING)
        carries_every_handling(gate)
        upstream_error(reach(gate, "GET", "closed.test"), "could not connect to closed.test:80")
    assert f"target {at.ORIGIN} port 80" in sshd.log and "target origin.test" not in sshd.log
    assert at.GATEWAY_SIDE not in str(origin.connections)


@pytest.mark.needs("squid", "haproxy", "curl", "sshd")
def test_a_parent_behind_tls_is_verified(gate_with, parent, squid, ca, dns, origin, sshd):
    settings = f"listen tls\n bind {at.GATEWAY_SIDE}:3130 ssl crt {ca.issue('parent.test')}\n"
    for name in ("parent.test", "impostor.test"):
        dns.set(name, at.GATEWAY_SIDE)
    with middleboxes.haproxy(f"{settings} server squid {PARENT}:{squid.port}", at.GATEWAY_SIDE, 3130):
        gate = gate_with(parent("https://parent.test:3130"), EVERY_HANDLING)
        carries_every_handling(gate)
        assert gate.run("curl", "-fsS", "https://dual.test/bytes/5000000", text=False).stdout == content(
            5000000
        )
        gate = gate_with(parent("https://impostor.test:3130"))
        upstream_error(reach(gate, "GET", "origin.test"), "certificate is not trusted")


@pytest.mark.needs("squid")
def test_squids_refusals_say_what_to_change(gate_with, parent, default_squid, origin):
    upstream_error(reach(gate_with(parent(default_squid.url)), "GET", "origin.test"), "or set `forward_http`")
    for more in ("", "forward_http: true"):
        gate = gate_with(parent(default_squid.url, more, password="wrong"))
        upstream_error(reach(gate, "GET", "origin.test"), "wants other credentials")
    assert not origin.connections


@pytest.mark.needs("squid")
def test_forwarded_http_is_still_checked_and_shows_no_page_of_squids(
    gate_with, parent, default_squid, origin, private_canary
):
    rules = "[origin.test, private.test, closed.test]"
    gate = gate_with(parent(default_squid.url, "forward_http: true"), rules)
    with gate.connect() as sock:
        for body in ("one", "two"):
            sock.sendall(head("POST", "http://origin.test/echo", "Content-Length: 3") + body.encode())
            assert read_reply(sock).body == body.encode()
    default_squid.wait_for_line(f"POST http://origin.test/echo 200 {USER}")
    assert BASIC not in str([request.headers for request in origin.requests])
    upstream_error(reach(gate, "GET", "closed.test"), "ERR_CONNECT_FAIL")
    upstream_error(ask(gate, head("TRACE", "http://origin.test/", "Max-Forwards: 0")), "refused CONNECT")
    refused(gate, reach(gate, "GET", "private.test"), "private_address")
    private_canary.assert_untouched()


@pytest.mark.needs("squid", "curl")
def test_send_names_needs_no_dns(gate_with, parent, default_squid, origin):
    rules = "[origin.test, {host: dual.test, handling: tunnel}, localhost]"
    gate = gate_with(parent(default_squid.url, "send_names: true"), rules)
    for url in ("https://origin.test/", "https://dual.test/", "http://origin.test/"):
        assert gate.run("curl", "-fsS", url).stdout == "hello"
    for line in ("CONNECT origin.test:443", "CONNECT dual.test:443", "GET http://origin.test/"):
        default_squid.wait_for_line(f"{line} 200 {USER}")
    assert not gate.events(kind="dns")
    refused(gate, reach(gate, "GET", "canary.test"), "host_not_allowed")
    assert reach(gate, "CONNECT", "localhost:443").status != 200


@pytest.mark.parametrize("more", ["", "send_names: true, except: [alias.test]"])
@pytest.mark.parametrize("url_host", ["parent.test", at.PRIVATE])
def test_no_session_reaches_the_parent(gate_with, parent, dns, private_canary, url_host, more):
    dns.set("parent.test", at.PRIVATE)
    dns.set("alias.test", at.PRIVATE)
    hosts = ("alias.test", at.PRIVATE, url_host)
    rules = [{"host": host, "ports": [8080], "private": [at.PRIVATE]} for host in dict.fromkeys(hosts)]
    gate = gate_with(parent(f"http://{url_host}:8080", more), json.dumps(rules))
    for host in hosts:
        for method in ("CONNECT", "GET"):
            event = refused(gate, reach(gate, method, f"{host}:8080"), "private_address")
            assert "the parent proxy" in event["detail"]
    private_canary.assert_untouched()


def test_only_exceptions_and_loopback_go_direct_when_the_parent_is_down(gate_with, parent, origin, dns):
    dns.set("a.inner.test", at.ORIGIN)
    with socket.create_server(("127.0.0.1", 0)) as local:
        port = local.getsockname()[1]
        own = f"{{host: 127.0.0.1, ports: [{port}], handling: raw, private: [127.0.0.1]}}"
        section = parent(f"http://{at.CLOSED}:3128", "except: ['*.inner.test', '2001:db8::/64']")
        gate = gate_with(section, f"[origin.test, a.inner.test, v6.test, {own}]")
        upstream_error(reach(gate, "GET", "origin.test"), "Cannot connect to the parent proxy")
        assert not origin.connections
        assert [reach(gate, "GET", host).body for host in ("a.inner.test", "v6.test")] == [b"hello"] * 2
        assert reach(gate, "CONNECT", f"127.0.0.1:{port}").status == 200


@pytest.mark.parametrize(
    ("scheme", "reply", "words"),
    [
        ("http", b"", "it closed the connection"),
        ("http", b"SSH-2.0-x\r\n", "did not answer in HTTP"),
        ("http", b"HTTP/1.1 200 OK\r\nX: " + b"x" * 20000, "more than 16384 bytes"),
        ("http", b"HTTP/1.1 302 %s\r\n\r\n" % BASIC.encode(), "status 302"),
        ("socks5", b"HTTP/1.1 400", "did not answer in SOCKS5"),
        ("socks5", b"\x05\xff", "wants other credentials"),
        ("socks5", b"\x05\x02\x01\x01", "wants other credentials"),
        ("socks5", b"\x05\x00\x05\x02\x00\x01", "not allowed by its rules"),
        ("socks5", b"\x05\x00\x05\x05\x00\x01", "connection refused"),
        ("https", b"HTTP/1.1 400 Bad Request\r\n\r\n", "TLS handshake with the parent proxy failed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_parent(gate_with, parent, scripted, origin, scheme, reply, words):
    def answer(sock):
        sock.sendall(reply)
        sock.shutdown(socket.SHUT_WR)
        read_rest(sock)

    upstream_error(reach(gate_with(parent(scripted(answer, scheme))), "GET", "origin.test"), words)
    assert not origin.connections


def test_a_silent_parent(gate_with, parent, scripted):
    gate = gate_with(parent(scripted(read_rest)), timeouts=Timeouts(dial=0.2))
    upstream_error(reach(gate, "GET", "origin.test"), "did not connect in time", 504)


def test_the_next_address_is_tried_and_an_early_greeting_is_kept(gate_with, parent, scripted):
    def answer(sock):
        over_v6 = read_head(sock).startswith(f"CONNECT [{at.ORIGIN_V6}]:7 ".encode())
        sock.sendall(ESTABLISHED + b"greeting" if over_v6 else b"HTTP/1.1 503 No\r\n\r\n")

    gate = gate_with(parent(scripted(answer)), RAW_RULE)
    with connected(gate, "dual.test:7") as sock:
        assert read_rest(sock) == b"greeting"
    gate.wait_for_event(kind="end", address=at.ORIGIN_V6)


def test_socks_with_a_password_and_a_name(gate_with, parent, scripted):
    login = b"\x01\x07gateway" + bytes([len(PASSWORD)]) + PASSWORD.encode()
    script = [
        (b"\x05\x02\x00\x02", b"\x05\x02"),
        (login, b"\x01\x00"),
        (b"\x05\x01\x00\x03\x09dual.test\x00\x07", b"\x05\x00\x00\x03\x01x\x00\x00greeting"),
    ]

    def answer(sock):
        for expected, reply in script:
            assert read_exactly(sock, len(expected)) == expected
            sock.sendall(reply)

    gate = gate_with(parent(scripted(answer, "socks5"), "send_names: true"), RAW_RULE)
    with connected(gate, "dual.test:7") as sock:
        assert read_rest(sock) == b"greeting"


def test_forwarded_requests_share_a_connection(gate_with, parent, raw_origin):
    def answer(sock):
        while read_head(sock):
            sock.sendall(b"HTTP/1.1 204 No Content\r\n\r\n")

    server = raw_origin(answer)
    gate = gate_with(parent(f"http://{at.RAW}:{server.port}", "forward_http: true"))
    with gate.connect() as sock:
        for _ in range(3):
            sock.sendall(head("GET", "http://origin.test/"))
            assert read_reply(sock).status == 204
    assert len(server.connections) == 1


@pytest.mark.needs("squid", "curl")
def test_a_summary_lists_what_the_parent_resolved(cell, squid, origin):
    section = f"{{url: '{squid.url}', user: {USER}, password: {{file: password}}, send_names: true}}"
    directory = cell.directory({"config.yaml": f"version: 1\nparent_proxy: {section}", "password": PASSWORD})
    policy = "version: 1\nallow: [origin.test, closed.test, {host: dual.test, handling: tunnel}]"
    urls = [
        "http://origin.test/",
        *["https://origin.test/"] * 2,
        "https://dual.test/",
        "https://closed.test/",
    ]
    flags = ["--config", directory / "config.yaml", "--summary", directory / "summary.md"]
    cell("curl", "-s", *urls, policy=policy, flags=flags)
    reached = (directory / "summary.md").read_text().partition("**Refused")[0]
    for row in ("`origin.test:80` | 1 | 0", "`origin.test:443` | 2 | 0", "`dual.test:443` | 0 | 1"):
        assert row in reached
    assert "closed.test" not in reached
