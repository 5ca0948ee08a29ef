"""`outgate connect`, alone and under a real ssh."""

import os
import shlex
import socket
import subprocess

import pytest

from tests.lab.embedded import embedded_gateway
from tests.lab.gateway import OUTGATE
from tests.lab.proxy_client import read_rest
from tests.lab.raw import read_head
from tests.lab.waiting import DEADLINE, wait_for
from tests.proxy.listener.test_socks import new_session

RAW = "version: 1\nallow: [{host: raw.test, ports: [22, 1024-65535], handling: raw}]"
PROXY_COMMAND = f"ProxyCommand={shlex.join(OUTGATE)} connect %h %p"


@pytest.fixture(scope="module")
def gate(shared_lab):
    with embedded_gateway(shared_lab, RAW) as running:
        yield running


def connect(*words, data=b"", **env):
    argv = [*OUTGATE, "connect", *map(str, words)]
    return subprocess.run(argv, input=data, capture_output=True, env=os.environ | env, timeout=DEADLINE)


def one_line(result, status):
    assert (result.returncode, result.stdout) == (status, b"")
    (line,) = result.stderr.decode().splitlines()
    return line


def reverse(sock):
    sock.sendall(b"first;")
    sock.sendall(read_rest(sock)[::-1])


def test_ssh_passes_a_raw_rule(gate, sshd):
    result = gate.run(*sshd.ssh("wc -c; exit 7", PROXY_COMMAND), input="x" * 3_000_000)
    assert (result.returncode, result.stdout, result.stderr) == (7, "3000000\n", ""), sshd.log
    assert gate.end_of(gate.wait_for_event(port=22, handling="raw"))["bytes_up"] > 3_000_000


def test_ssh_is_refused_without_raw(lab, sshd):
    with embedded_gateway(lab, "version: 1\nallow: ['raw.test:22']") as gate:
        assert gate.run(*sshd.ssh("true", PROXY_COMMAND)).returncode == 255
        gate.wait_for_event(port=22, verdict="deny", reason="protocol_not_allowed")
    assert sshd.connections == []


def test_the_reply_outlives_the_input_and_the_running_gateway_is_found(gate, raw_origin):
    data = os.urandom(1 << 20)
    result = connect("raw.test", raw_origin(reverse).port, "--state-dir", gate.state_dir, data=data)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout == b"first;" + data[::-1]


def test_the_input_outlives_the_reply(gate, raw_origin):
    heard = []

    def listen(sock):
        sock.shutdown(socket.SHUT_WR)
        heard.append(read_rest(sock))

    port = raw_origin(listen).port
    argv = [*OUTGATE, "connect", "raw.test", str(port), "--proxy", gate.proxy_url]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.read() == b""
        process.stdin.write(b"late")
    assert process.returncode == 0
    assert wait_for(lambda: heard, "the origin to hear it") == [b"late"]


@pytest.mark.parametrize(("variable", "scheme"), [("HTTPS_PROXY", "http"), ("all_proxy", "socks5h")])
def test_credentials_come_from_the_environment(gate, raw_origin, variable, scheme):
    id, token = new_session(gate, RAW)
    port = raw_origin(reverse).port
    result = connect("raw.test", port, data=b"ab", **{variable: f"{scheme}://{id}:{token}@{gate.proxy}"})
    assert result.stdout == b"first;ba"
    gate.wait_for_event(kind="connect", port=port, session=id)


def test_a_refusal_is_one_sentence(gate):
    result = connect("canary.test", 22, "--proxy", gate.proxy, HTTPS_PROXY="ftp://ignored.test")
    assert one_line(result, 1) == (
        "outgate: The proxy refused canary.test:22 (host_not_allowed): No allow rule covers canary.test."
    )
    line = one_line(connect("raw.test", 22, "--proxy", f"http://id:hunter2@{gate.proxy}"), 1)
    assert "no_session" in line and "hunter2" not in line


def test_bad_usage_and_an_absent_proxy(lab, tmp_path):
    assert "outgate serve" in one_line(connect("raw.test", 22, "--state-dir", tmp_path), 2)
    assert "not a host" in one_line(connect("a\r\nb", 22), 2)
    line = one_line(connect("raw.test", 22, HTTPS_PROXY="http://id:hunter2@127.0.0.1:x"), 2)
    assert "HTTPS_PROXY" in line and "hunter2" not in line
    assert "Cannot reach" in one_line(connect("raw.test", 22, "--proxy", "127.0.0.1:1"), 1)


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (b"SSH-2.0-x\r\n", "did not answer as an HTTP proxy"),
        (b"HTTP/1.1 403 No\r\n\r\n<html>", "with status 403."),
        (b'HTTP/1.1 403 No\r\n\r\n{"reason": "r", "detail": "a\\n\\u001b[2J"}', "(r): a??[2J"),
    ],
)
def test_another_kind_of_proxy(raw_origin, answer, told):
    other = raw_origin(lambda sock: (read_head(sock), sock.sendall(answer)))
    assert told in one_line(connect("raw.test", 22, "--proxy", f"{other.address}:{other.port}"), 1)
