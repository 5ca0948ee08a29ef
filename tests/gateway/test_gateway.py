"""A gateway's start and end: whatever cannot be set up stops it, and nothing is left behind."""

import ipaddress
import socket
import stat
import subprocess
import sys

import pytest

from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import running_gateways
from outgate.base.net import Endpoint
from outgate.base.state_dir import StateDir
from tests.lab import addresses as at
from tests.lab.embedded import embedded_gateway
from tests.lab.proxy_client import connected, head, read_reply, read_rest

POLICY = "version: 1\nallow: [origin.test, {host: dual.test, handling: raw}]"


def refusal_to_start(lab, **settings):
    with pytest.raises(OutgateError) as error, embedded_gateway(lab, POLICY, **settings):
        pass
    return str(error.value)


@pytest.mark.parametrize("directory", ["file", "file/below", "/proc/outgate", "/proc/sys"])
def test_an_unwritable_state_directory(lab, tmp_path, directory):
    (tmp_path / "file").touch()
    assert "choose another with --state-dir" in refusal_to_start(lab, state=StateDir(tmp_path / directory))


def test_a_shared_directory_is_not_taken_over(lab, tmp_path):
    tmp_path.chmod(0o1777)
    assert "shared with other users" in refusal_to_start(lab, state=StateDir(tmp_path))
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o1777


def test_the_state_directory_is_made_private(lab, tmp_path):
    tmp_path.chmod(0o755)
    with embedded_gateway(lab, POLICY, state=StateDir(tmp_path)):
        assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_an_unwritable_journal(lab, tmp_path):
    (tmp_path / "audit").touch()
    assert "The journal in" in refusal_to_start(lab, state=StateDir(tmp_path))
    assert running_gateways(StateDir(tmp_path)) == []


def test_a_missing_ca_key_is_not_the_cue_for_a_new_ca(lab, tmp_path):
    with embedded_gateway(lab, POLICY, state=StateDir(tmp_path)):
        certificate = (tmp_path / "ca.pem").read_bytes()
    (tmp_path / "ca.key").unlink()
    assert "ca.key is missing" in refusal_to_start(lab, state=StateDir(tmp_path))
    assert (tmp_path / "ca.pem").read_bytes() == certificate


@pytest.mark.parametrize(
    ("option", "kind"),
    [("listen", socket.SOCK_STREAM), ("dns", socket.SOCK_STREAM), ("dns", socket.SOCK_DGRAM)],
)
def test_a_port_in_use(lab, option, kind):
    with socket.socket(type=kind) as holder:
        holder.bind(("127.0.0.1", 0))
        taken = Endpoint.of(holder)
        message = refusal_to_start(lab, **{option: taken})
    assert (
        message
        == f"Cannot listen on {taken} (Address already in use); choose another address with --{option}."
    )


@pytest.mark.parametrize("option", ["listen", "dns"])
@pytest.mark.parametrize("address", ["0.0.0.0", "[::]", at.GATEWAY_SIDE])
def test_a_listener_beyond_loopback_needs_allow_from(lab, option, address):
    assert "--allow-from" in refusal_to_start(lab, **{option: Endpoint.parse(f"{address}:0")})


@pytest.mark.parametrize(("network", "status"), [(at.WORLD_SIDE, 200), (at.GATEWAY_SIDE, 407)])
def test_allow_from_says_who_gets_the_policy(lab, network, status):
    settings = {
        "listen": Endpoint.parse(f"{at.GATEWAY_SIDE}:0"),
        "allow_from": (ipaddress.ip_network(network),),
    }
    with embedded_gateway(lab, POLICY, **settings) as gate:
        with lab.world.inside():
            sock = gate.connect()
        with sock:
            sock.sendall(head("GET", "http://origin.test/"))
            assert read_reply(sock).status == status
        assert gate.wait_for_event(kind="request")["source"] == at.WORLD_SIDE


def test_the_end_cuts_what_is_open_and_records_it(lab):
    with embedded_gateway(lab, POLICY) as gate:
        assert [running.proxy for running in running_gateways(StateDir(gate.state_dir))] == [gate.proxy]
        socks = [gate.connect(), *(connected(gate, f"{host}:80") for host in ("dual.test", "origin.test"))]
        socks.append(streaming := connected(gate, "origin.test:80"))
        streaming.sendall(head("GET", "/sse", "Host: origin.test"))
        assert read_reply(streaming).status == 200
    for sock in socks:
        with sock:
            assert b"0\r\n\r\n" not in read_rest(sock)
    passed = {event["id"] for event in gate.events(verdict="allow") if event["kind"] != "dns"}
    assert len(passed) == 4
    assert {event["id"] for event in gate.events(kind="end") if "duration_ms" in event} == passed
    assert running_gateways(StateDir(gate.state_dir)) == []
    with pytest.raises(ConnectionRefusedError):
        gate.connect()


def test_a_runs_own_gateway_starts_without_the_data_paths_libraries():
    code = "import sys, outgate.gateway.gateway; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"dns", "dnslib", "h2", "hyperscan", "mitmproxy", "aiohttp", "pydantic"} & set(loaded)
