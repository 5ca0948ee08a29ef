import json
import shutil
import socket
import ssl
import subprocess

import httpx
import pytest

from outgate.base.errors import OutgateError
from outgate.proxy.timeouts import Timeouts
from tests.lab import addresses as at
from tests.lab.gateway import OUTGATE
from tests.lab.pages import content
from tests.lab.proxy_client import head, reach, read_exactly, read_reply, read_rest, refused
from tests.lab.waiting import DEADLINE, wait_for

SIZE = 5_000_000


def section(pem, more=""):
    return f"listen_tls: {{listen: '127.0.0.1:0', certificate: {pem}, key: {pem}, {more}}}"


@pytest.fixture
def secure(ca):
    return section(ca.issue("127.0.0.1"))


def plain_socket(gate):
    return socket.create_connection(("127.0.0.1", gate.inner.tls_proxy.port), DEADLINE)


def tls_socket(gate, ca, name="127.0.0.1"):
    with plain_socket(gate) as sock:
        return ca.client_context().wrap_socket(sock, server_hostname=name)


def raw_tunnel(gate_with, secure, ca, server, **settings):
    gate = gate_with(secure, f"[{{host: raw.test, ports: [{server.port}], handling: raw}}]", **settings)
    sock = tls_socket(gate, ca)
    sock.sendall(head("CONNECT", f"raw.test:{server.port}"))
    assert read_reply(sock).status == 200
    return gate, sock


def wait_until_empty(gate):
    proxy_server = gate.inner._path.proxy_server
    wait_for(
        lambda: not proxy_server.bridges and not proxy_server.connections, "every connection to be let go"
    )


@pytest.mark.needs("curl", "sshd")
def test_a_session_uses_every_handling_by_the_url_that_it_is_given(
    gateway, config_file, secure, ca, origin, sshd, tmp_path
):
    gate = gateway(None, "--config", config_file(secure))
    (policy := tmp_path / "policy.yaml").write_text(
        "version: 1\nallow: [origin.test, {host: dual.test, handling: tunnel},"
        " {host: raw.test, ports: [22], handling: raw}]"
    )

    def outgate(*words):
        return json.loads(
            subprocess.check_output([*OUTGATE, *words, "--json", "--state-dir", gate.state_dir])
        )

    session = outgate("session", "create", "--policy", policy)
    url, bare = session["proxy_url"], outgate("env", "--tls")["HTTPS_PROXY"]
    assert bare.startswith("https://127.0.0.1:") and url.startswith("https://") and url.endswith(bare[8:])
    assert session["env"]["HTTPS_PROXY"] == url
    trust = ssl.create_default_context(cafile=gate.client_env["SSL_CERT_FILE"])
    with httpx.Client(
        proxy=httpx.Proxy(url, ssl_context=ca.client_context()), verify=trust, timeout=DEADLINE
    ) as client:
        for site in ("https://origin.test", "https://dual.test", "http://origin.test"):
            done = gate.run(
                "curl", "-fsS", "--proxy-cacert", ca.path, "-x", url, f"{site}/bytes/{SIZE}", text=False
            )
            assert done.stdout == content(SIZE), done.stderr
            assert client.post(f"{site}/echo", content=content(200_000)).content == content(200_000)
    with ca.client_context().wrap_socket(socket.socket(), server_hostname="127.0.0.1") as sock:
        sock.settimeout(DEADLINE)
        sock.connect(("127.0.0.1", httpx.URL(url).port))
        sock.sendall(head("CONNECT", "raw.test:22", f"Proxy-Authorization: Bearer {session['token']}"))
        assert (read_reply(sock).status, read_exactly(sock, 8)) == (200, b"SSH-2.0-")
    events = gate.events(kind="connect", session=session["id"], source="127.0.0.1")
    assert {event["handling"] for event in events} == {"inspect", "tunnel", "raw"}
    assert (
        "407"
        in gate.run("curl", "-fsS", "--proxy-cacert", ca.path, "-x", bare, "https://origin.test/").stderr
    )


def test_half_close_keeps_the_reply(gate_with, secure, ca, raw_origin):
    server = raw_origin(lambda sock: sock.sendall(read_rest(sock)))
    gate, sock = raw_tunnel(gate_with, secure, ca, server)
    with sock:
        sock.sendall(content(SIZE))
        socket.socket.shutdown(sock, socket.SHUT_WR)  # SSLSocket's own would stop decrypting
        assert read_rest(sock) == content(SIZE)
    wait_until_empty(gate)


def flood(sock):
    for _ in range(1000):
        sock.sendall(bytes(1 << 20))


def test_a_cut_frees_a_client_that_never_reads(gate_with, secure, ca, raw_origin):
    gate, sock = raw_tunnel(gate_with, secure, ca, raw_origin(flood))
    with sock:
        (bridge,) = gate.inner._path.proxy_server.bridges
        wait_for(lambda: bridge._outer.congested, "the bridge to fill")
        gate.policy_path.write_text("version: 1\nallow: []")
        assert gate.wait_for_event(kind="end", reason="host_not_allowed")["bytes_down"] < 64 << 20
        wait_until_empty(gate)


def test_a_reset_ends_the_tunnel_though_the_origin_stays(gate_with, secure, ca, lab):
    with lab.world.listen(at.RAW) as listener:
        server = type("Server", (), {"port": listener.getsockname()[1]})
        gate, sock = raw_tunnel(gate_with, secure, ca, server)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")
        sock.close()
        gate.wait_for_event(kind="end")
        wait_until_empty(gate)


def test_a_refused_client_that_stays_is_let_go(gate_with, secure, ca):
    gate = gate_with(secure)
    with tls_socket(gate, ca) as sock:
        sock.sendall(head("CONNECT", "canary.test:443"))
        refused(gate, read_reply(sock), "host_not_allowed")
        wait_until_empty(gate)


def test_plain_text_and_silence_are_turned_away(gate_with, secure, origin):
    gate = gate_with(secure)
    with plain_socket(gate) as sock:
        sock.sendall(head("GET", "http://origin.test/"))
        assert b"hello" not in read_rest(sock)
    assert "https:// proxy URL" in gate.wait_for_event(reason="client_tls_failed")["detail"]
    with plain_socket(gate_with(secure, timeouts=Timeouts(opening=0.2))) as sock:
        assert read_rest(sock) == b""


def test_no_session_reaches_the_listener(gate_with, ca):
    pem = ca.issue("127.0.0.1")
    config = f"listen_tls: {{listen: '127.0.0.6:8443', certificate: {pem}, key: {pem}}}"
    gate = gate_with(config, "[{host: 127.0.0.6, ports: [8443], private: [127.0.0.6]}]")
    refused(gate, reach(gate, "CONNECT", "127.0.0.6:8443"), "private_address")


def test_the_files_are_read_again_and_bad_ones_change_nothing(gate_with, ca, tmp_path):
    pem = shutil.copy(ca.issue("old.test"), tmp_path / "listener.pem")
    gate = gate_with(section(pem))
    assert gate.inner.tls_proxy_url == f"https://old.test:{gate.inner.tls_proxy.port}"

    def serves(name):
        try:
            tls_socket(gate, ca, name).close()
        except ssl.SSLCertVerificationError:
            return False
        return True

    pem.write_text("half written")
    wait_for(lambda: serves("old.test") and "stays in use" in gate.stderr, "a warning")
    assert serves("old.test")
    shutil.copy(ca.issue("new.test"), pem)
    wait_for(lambda: serves("new.test"), "the new certificate")


def test_the_url_needs_a_host(gate_with, ca, tmp_path):
    wild = ca.issue("*.gateways.test")
    assert (
        gate_with(section(wild, "advertise: a.gateways.test")).inner.tls_proxy_url
        == "https://a.gateways.test:443"
    )
    with pytest.raises(OutgateError, match="add `advertise"):
        gate_with(section(wild))
    with pytest.raises(OutgateError, match="`listen_tls` cannot use"):
        gate_with(section(tmp_path / "missing.pem"))
