import contextlib
import signal
import subprocess
import sys

import pytest

from outgate.cli.main import main
from outgate.gateway.gateway import Gateway
from tests.lab.gateway import OUTGATE
from tests.lab.proxy_client import connected, head, reach, read_reply, read_rest, refused
from tests.lab.waiting import DEADLINE, wait_for

POLICY = "version: 1\nallow: [origin.test, {host: dual.test, handling: raw}]"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--listen", "8080"], "--listen '8080' needs a port"),
        (["--dns", "dns.test:53"], "--dns 'dns.test:53' needs an IP address"),
        (["--upstream-dns", "127.0.0.1:0"], "--upstream-dns cannot take port 0"),
        (["--allow-from", "10.0.0.1/8"], "write 10.0.0.0/8"),
        (["--assume-public", "0.0.0.0/0"], "never public"),
        (["--drain", "inf"], "--drain cannot be 'inf'"),
        (["--state-dir", "~no-such-user/state"], "give --state-dir a full path"),
        (["--policy", "missing.yaml"], "missing.yaml"),
        (["--policy", "typo.yaml"], "typo.yaml:2"),
        (["--policy", "good.yaml", "--listen", "0.0.0.0:0"], "--allow-from CIDR"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_bad_flag_gets_one_sentence(lab, tmp_path, monkeypatch, capsys, flags, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.yaml").write_text(POLICY)
    (tmp_path / "typo.yaml").write_text("version: 1\nalow: [origin.test]")
    monkeypatch.setenv("OUTGATE_STATE_DIR", "state")
    monkeypatch.setattr(sys, "argv", ["outgate", "serve", *flags])
    monkeypatch.setattr("outgate.cli.gateway_process.run_gateway", lambda settings, *_: Gateway(settings))
    with pytest.raises(SystemExit) as stopped:
        main()
    (line,) = capsys.readouterr().err.splitlines()
    assert stopped.value.code == 2
    assert line.startswith("outgate: ") and words in line
    assert not (tmp_path / "state").exists()


def test_without_a_policy_or_a_resolver_and_with_its_port_taken(gateway, dns):
    gate = gateway(None, "--dns", "off", "--admin", "off")
    gate.wait_for_stderr(f"outgate: Ready: proxy on {gate.proxy}.\noutgate: There is no --policy")
    refused(gate, reach(gate, "CONNECT", "origin.test:443"), "no_session", 407)
    assert gate.dns is None
    argv = [*OUTGATE, "serve", "--state-dir", gate.state_dir, "--listen", str(gate.proxy)]
    second = subprocess.run(argv, capture_output=True, text=True, timeout=3 * DEADLINE, check=False)
    assert (second.returncode, second.stderr.count("\n")) == (2, 1)
    assert f"Cannot listen on {gate.proxy}" in second.stderr


def listens(gate):
    with contextlib.suppress(ConnectionError), gate.connect():
        return True


def test_sigterm_lets_traffic_finish_and_takes_no_more(gateway, origin):
    gate = gateway(POLICY, "--drain", "10m")
    with (
        connected(gate, "origin.test:80") as idle,
        connected(gate, "dual.test:80") as tunnel,
        gate.connect() as busy,
    ):
        idle.sendall(head("GET", "/", "Host: origin.test"))
        assert read_reply(idle).status == 200
        busy.sendall(head("GET", "http://origin.test/hold"))
        wait_for(lambda: len(origin.requests) == 2, "the held request")
        gate.process.terminate()
        wait_for(lambda: not listens(gate), "the listener to close")
        assert idle.recv(1) == b""
        origin.release()
        assert read_reply(busy).body == b"released"
        tunnel.sendall(head("GET", "/", "Host: dual.test", "Connection: close"))
        assert read_reply(tunnel).body == b"hello"
        assert gate.process.poll() is None
    assert gate.process.wait(DEADLINE) == 0
    assert [event.get("reason") for event in gate.events(kind="end")] == [None] * 4
    assert gate.events()[-1]["action"] == "closed"


@pytest.mark.parametrize("drain", ["0.1", "600"], ids=["the limit", "a second signal"])
def test_what_ends_a_drain(gateway, drain):
    gate = gateway(POLICY, "--drain", drain)
    with connected(gate, "dual.test:80") as tunnel:
        gate.process.send_signal(signal.SIGINT)
        gate.wait_for_stderr("Stopping")
        if drain == "600":
            gate.process.terminate()
        with pytest.raises(ConnectionResetError):
            tunnel.recv(1)
    assert gate.process.wait(DEADLINE) == 0
    assert gate.wait_for_event(kind="end")["detail"] == "The gateway is shutting down."


def test_the_next_start_recovers_from_kill_9(gateway):
    first = gateway(POLICY)
    with connected(first, "dual.test:80") as tunnel:
        opened, certificate = first.wait_for_event(kind="connect"), first.ca_path.read_bytes()
        first.kill()
        assert read_rest(tunnel) == b""
    (segment,) = first.state_dir.glob("audit/**/*.jsonl")
    with segment.open("ab") as file:
        file.write(b'{"v":1,"torn')

    argv = [*OUTGATE, "serve", "--state-dir", first.state_dir, "--policy", first.policy_path, "--admin=off"]
    with subprocess.Popen([*argv, "--listen", str(first.proxy), "--dns", str(first.dns)]) as second:
        try:
            wait_for(lambda: len(first.events(action="loaded")) == 2, "the second start")
            refused(first, reach(first, "CONNECT", "canary.test:80"), "host_not_allowed")
        finally:
            second.terminate()
    assert second.returncode == 0
    recovered = first.wait_for_event(kind="journal", action="recovered", stream=opened["stream"])
    assert (recovered["unended"], recovered["torn_line"]) == (1, '{"v":1,"torn')
    assert first.end_of(opened)["stream"] == opened["stream"]
    numbers = [event["seq"] for event in first.events(stream=opened["stream"])]
    assert numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    assert first.ca_path.read_bytes() == certificate
