import errno
import os
import socket
import subprocess
import sys
from ipaddress import IPv4Network

import pytest

from outgate.base.errors import OutgateError
from outgate.runtime.network import namespace
from outgate.runtime.spec import CannotStart
from tests.lab import addresses
from tests.lab.cell_networks import bare_cell
from tests.lab.waiting import wait_for
from tests.lab.world import find_program

pytestmark = [pytest.mark.needs("ip", "nft"), pytest.mark.usefixtures("shared_lab")]

ECHO = b"\x08" + bytes(7)


@pytest.fixture
def cell():
    with bare_cell() as made:
        yield made


@pytest.mark.parametrize(
    "address",
    [addresses.CANARY, addresses.GATEWAY_SIDE, addresses.LINK_LOCAL, str(namespace.GATEWAY_ADDRESS)],
)
def test_all_tcp_arrives_at_the_listener_with_its_destination(cell, canary, address):
    for port in (1, 22, 53, 443, 65535):
        with cell.connect(address, port), cell.cell_network.sockets.tcp.accept()[0] as accepted:
            assert accepted.getsockname() == (address, port)
    canary.assert_untouched()


def test_every_udp_packet_is_refused_however_many_there_are(cell):
    with cell.connect(addresses.CANARY, 443, socket.SOCK_DGRAM) as sock:
        for _ in range(2000):  # beyond the kernel's usual limits on ICMP
            sock.send(b"quic")
            with pytest.raises(ConnectionRefusedError):
                sock.recv(1)


def test_ping_and_ipv6_are_refused(cell):
    with cell.connect(addresses.CANARY, 0, socket.SOCK_DGRAM, socket.IPPROTO_ICMP) as ping:
        ping.send(ECHO)
        with pytest.raises(OSError, match=os.strerror(errno.EHOSTUNREACH)):
            ping.recv(64)
    with pytest.raises(ConnectionRefusedError):
        cell.connect(addresses.CANARY_V6, 443)
    with cell.connect(addresses.CANARY_V6, 53, socket.SOCK_DGRAM) as sock:
        for _ in range(200):
            sock.send(b"query")
            with pytest.raises(ConnectionRefusedError):
                sock.recv(1)


def test_with_the_sockets_closed_nothing_works(cell):
    cell.cell_network.sockets.close()
    with pytest.raises(ConnectionRefusedError):
        cell.connect(addresses.ORIGIN, 443)
    with cell.connect(addresses.DNS, 53, socket.SOCK_DGRAM) as sock:
        sock.send(b"query")
        with pytest.raises(ConnectionRefusedError):
            sock.recv(1)


def test_the_link_ends_with_the_gateway_namespaces_last_holder(cell):
    def devices():
        return [name for _, name in cell.inside(socket.if_nameindex)]

    cell.holder.close()
    assert "eth0" in devices()
    cell.cell_network.sockets.close()
    wait_for(lambda: "eth0" not in devices(), "the link to go")


def test_localhost_is_the_cells_own(cell):
    with (
        cell.inside(lambda: socket.create_server(("", 80))) as server,
        cell.connect("127.0.0.1", 80),
        server.accept()[0],
        bare_cell() as other,
    ):
        for address in ("127.0.0.1", str(namespace.CELL_ADDRESS)):
            with pytest.raises(ConnectionRefusedError):
                other.connect(address, 80)


def test_the_callers_network_is_untouched():
    def state():
        commands = (("ip", "-o", "link"), ("ip", "rule"), ("ip", "route"), ("nft", "list", "ruleset"))
        return [subprocess.check_output([find_program(name), *rest]) for name, *rest in commands]

    before = state()
    with bare_cell():
        assert state() == before


@pytest.mark.parametrize(
    "pool", ["198.18.0.0/25", "127.0.0.0/16", "169.0.0.0/8", "192.0.0.0/16", "0.0.0.0/0"]
)
def test_a_bad_pool_is_refused(pool):
    with pytest.raises(OutgateError, match=f"--pool {pool}"), bare_cell(IPv4Network(pool)):
        pass


def test_rules_that_do_not_load_stop_the_start(monkeypatch):
    monkeypatch.setattr(namespace, "RULES", "table nonsense {")
    with pytest.raises(CannotStart, match="nft could not set up"), bare_cell():
        pass


def test_a_missing_tool_is_named(monkeypatch):
    assert namespace.unavailable() is None
    monkeypatch.setattr(namespace, "_find", lambda name: None if name == "nft" else name)
    assert namespace.unavailable().fix == "sudo apt-get install nftables"
    with pytest.raises(CannotStart, match="install nftables"), bare_cell():
        pass


@pytest.mark.needs(root=True)
def test_an_ordinary_user_can_build_one():
    script = f"""
import ctypes, os, socket
from outgate.runtime.namespaces import enter_namespaces, is_host_root
from outgate.runtime.network.namespace import DEFAULT_POOL, CellNetwork
os.setgid(4242); os.setuid(4242)
ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # dumpable again, as after an exec
enter_namespaces()
with CellNetwork.build(DEFAULT_POOL) as network:
    os.setns(network.cell_network, os.CLONE_NEWNET)
    client = socket.socket()
    client.connect(("{addresses.ORIGIN}", 443))
    print(os.getuid(), is_host_root(), *network.sockets.tcp.accept()[0].getsockname())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    assert output.split() == ["0", "False", addresses.ORIGIN, "443"]


def test_a_cell_cannot_use_another_source_address(cell):
    sockets = cell.cell_network.sockets
    assert cell.run("ip", "address", "add", "192.0.0.9/32", "dev", "eth0").returncode == 0
    for source in ("192.0.0.9", str(namespace.CELL_ADDRESS)):
        with cell.inside(lambda: socket.socket(type=socket.SOCK_DGRAM)) as sock:
            sock.bind((source, 0))
            sock.sendto(source.encode(), (addresses.DNS, 53))
    assert sockets.dns.recv(64) == str(namespace.CELL_ADDRESS).encode()
