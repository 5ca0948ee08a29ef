"""Both ends of the link.

Loopback sockets stand in for a gateway namespace's, so each connection is to 127.0.0.1.
"""

import contextlib
import dataclasses
import ipaddress
import os
import pwd
import select
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import dns.message
import dns.query
import psutil
import pytest

from outgate.base import unix_sockets
from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import attach_sockets, running_gateways
from outgate.base.state_dir import StateDir
from outgate.resolver.upstream import system_upstreams
from outgate.runtime.network.gateway_link import (
    CellRequest,
    Denial,
    GatewayLink,
    GatewayLost,
    GatewayOptions,
    Report,
)
from outgate.runtime.spec import CannotStart
from tests.base.test_linux import assert_powerless
from tests.lab import addresses
from tests.lab.embedded import embedded_gateway
from tests.lab.gateway import Gateway
from tests.lab.waiting import DEADLINE, wait_for

POLICY = "version: 1\nallow: [origin.test]"
REQUEST = CellRequest(POLICY, "r-1", "namespace", "python", ipaddress.IPv4Network("198.18.0.0/24"))


def open_cell(link, request, sockets):
    link.offer(request, sockets)
    return link.opened()


def close_cell(link, exit_fields):
    link.end(exit_fields)
    return link.report()


@pytest.fixture
def cell_network(lab):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_NETLINK, socket.SOCK_RAW) as refused,
    ):
        udp.bind(("127.0.0.1", 0))
        yield SimpleNamespace(tcp=tcp, dns=udp, refused=refused, port=tcp.getsockname()[1])


@pytest.fixture(scope="module")
def gate(shared_lab):
    with embedded_gateway(shared_lab, None) as gate:
        yield gate


@pytest.fixture
def link(gate):
    with GatewayLink.attach(StateDir(gate.state_dir)) as link:
        yield link


@pytest.fixture
def options(lab, tmp_path):
    return GatewayOptions(StateDir(tmp_path / "state"), upstream_dns=(addresses.DNS,))


def events(options, **fields):
    return Gateway.events(SimpleNamespace(state_dir=options.state.path), **fields)


def knock(cell_network):
    with socket.create_connection(cell_network.tcp.getsockname(), DEADLINE) as client:
        client.sendall(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")


def look_up(cell_network, name):
    query = dns.message.make_query(name, "A")
    return dns.query.udp(query, "127.0.0.1", DEADLINE, cell_network.dns.getsockname()[1])


def test_a_cell_is_a_session_from_open_to_close(gate, link, cell_network):
    cell = open_cell(link, dataclasses.replace(REQUEST, labels={"job": "7"}), cell_network)
    assert gate.api("GET", f"/v1/sessions/{cell.session}").json()["labels"] == {"job": "7"}
    assert gate.ca_path.read_bytes() in cell.ca_bundle.read_bytes()
    assert cell.trust_store.stat().st_size and not cell.dry_run
    for name in ("origin.test", "other.test", "other.test"):
        look_up(cell_network, name)
    knock(cell_network)
    denials = close_cell(link, {"exit_status": 3, "seq": 0, "user": "forged"}).denials
    assert denials[0] == Denial("dns", "other.test", None, "host_not_allowed", "deny", 2)
    assert [(one.kind, one.host, one.port) for one in denials[1:]] == [
        ("connect", "127.0.0.1", cell_network.port)
    ]
    started, ended = gate.events(kind="cell", session=cell.session)
    both = {"run_id": "r-1", "runtime": "namespace", "executable": "python"}
    both["user"] = pwd.getpwuid(os.geteuid()).pw_name
    assert started.items() >= (both | {"action": "started"}).items()
    assert ended.items() >= (both | {"action": "ended", "exit_status": 3}).items()
    assert gate.events(session=cell.session, action="revoked")


def test_dry_run_is_the_policys_mode(link, cell_network):
    assert open_cell(link, dataclasses.replace(REQUEST, dry_run=True), cell_network).dry_run
    look_up(cell_network, "other.test")
    assert [(one.host, one.verdict) for one in close_cell(link, {}).denials] == [("other.test", "would_deny")]


def test_an_operator_can_revoke_a_cell(gate, link, cell_network):
    session = open_cell(link, REQUEST, cell_network).session
    assert gate.api("DELETE", f"/v1/sessions/{session}").is_success
    knock(cell_network)
    assert [one.reason for one in close_cell(link, {}).denials] == ["no_session"]


def test_a_link_that_drops_ends_the_session_and_the_network(gate, link, cell_network):
    session, address = open_cell(link, REQUEST, cell_network).session, cell_network.tcp.getsockname()
    cell_network.tcp.close()
    link.drop()
    gate.wait_for_event(kind="session", session=session, action="revoked")
    assert "supervisor left" in gate.wait_for_event(kind="cell", session=session, action="ended")["detail"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address, DEADLINE)


def test_a_policy_larger_than_the_sockets_buffer_arrives_whole(link, cell_network):
    open_cell(link, dataclasses.replace(REQUEST, policy="# padding\n" * 60_000 + POLICY), cell_network)
    look_up(cell_network, "origin.test")
    assert close_cell(link, {}) == Report()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"policy": "version: 1\nalow: []"}, "the cell's policy:2"),
        ({"labels": {"a b": "c"}}, "label 'a b'"),
        ({"labels": {"a": "\x1b[2J"}}, "label 'a'"),
        ({"ttl": float("nan")}, "ttl"),
        ({"pool": "::/0"}, "fields"),
        ({"executable": ["ls", "-l"]}, "executable"),
    ],
)
def test_a_bad_request_makes_no_session(gate, link, cell_network, change, words):
    before = gate.events(kind="session", action="created")
    with pytest.raises(CannotStart, match=words):
        open_cell(link, dataclasses.replace(REQUEST, **change), cell_network)
    assert gate.events(kind="session", action="created") == before


@pytest.mark.parametrize("wrong", ["tcp", "dns", "refused"])
@pytest.mark.parametrize("stand_in", [socket.socket, lambda: Path(os.devnull).open()])  # noqa: SIM115
def test_each_descriptor_is_checked(link, cell_network, wrong, stand_in):
    with stand_in() as other, pytest.raises(CannotStart, match="three sockets"):
        open_cell(link, REQUEST, SimpleNamespace(**vars(cell_network) | {wrong: other}))


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (b"\0\0\0\x0e" + b'{"version": 0}', b"different releases"),
        (b"\0\0\0\2[]", b"no valid `open`"),
        (b"\xff\xff\xff\xff", b"over 64 MiB"),
    ],
)
def test_another_protocol_is_turned_away(gate, sent, words):
    with unix_sockets.connect(attach_sockets(StateDir(gate.state_dir))[0], DEADLINE) as raw:
        raw.sendall(sent)
        assert words in raw.recv(4096)


def test_another_user_is_turned_away_at_both_ends(gate, cell_network, monkeypatch):
    state = StateDir(gate.state_dir)
    assert stat.S_IMODE(attach_sockets(state)[0].stat().st_mode) == 0o600
    monkeypatch.setattr(unix_sockets, "peer_uid", lambda _: os.geteuid() + 1)
    with pytest.raises(CannotStart, match="run by this user"):
        GatewayLink.attach(state)
    with (
        GatewayLink(unix_sockets.connect(attach_sockets(state)[0], DEADLINE)) as link,
        pytest.raises(CannotStart, match="another user"),
    ):
        open_cell(link, REQUEST, cell_network)


def test_a_long_state_path_and_a_gateway_that_stops(lab, tmp_path, cell_network):
    state = StateDir(tmp_path / ("long" * 40))
    with embedded_gateway(lab, None, state=state, admin=None) as gate, GatewayLink.attach(state) as link:
        open_cell(link, REQUEST, cell_network)
        assert not select.select([link.lost], [], [], 0)[0]
        gate.stop()
        assert select.select([link.lost], [], [], DEADLINE)[0]
        with pytest.raises(GatewayLost):
            close_cell(link, {})
    assert list((state.path / "gateways").iterdir()) == []
    with pytest.raises(CannotStart, match="start one with `outgate serve`"):
        GatewayLink.attach(state)


def test_a_silent_gateway_is_not_waited_for(cell_network, monkeypatch):
    monkeypatch.setattr("outgate.runtime.network.gateway_link._OPEN_SECONDS", 0.05)
    ours, theirs = socket.socketpair()
    with theirs, GatewayLink(ours) as link, pytest.raises(CannotStart, match="did not answer in time"):
        open_cell(link, REQUEST, cell_network)


def test_an_own_gateway_is_powerless_unlisted_and_misses_no_early_attempt(
    options, cell_network, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "uvloop.py").write_text("raise SystemExit('imported from the working directory')")
    with GatewayLink.start(options) as link:
        open_cell(link, REQUEST, cell_network)
        process = psutil.Process(events(options, action="opened")[0]["pid"])
        assert_powerless(process.pid)
        assert os.getsid(process.pid) == process.pid
        assert os.readlink(f"/proc/{process.pid}/fd/0") == os.devnull
        assert os.readlink(f"/proc/{process.pid}/fd/1") != os.readlink("/proc/self/fd/1")
        assert os.readlink(f"/proc/{process.pid}/fd/1").startswith("pipe:")
        assert [one.laddr.port for one in process.net_connections("tcp")] == [cell_network.port]
        assert running_gateways(options.state) == attach_sockets(options.state) == []
        knock(cell_network)
        assert [one.port for one in close_cell(link, {}).denials] == [cell_network.port]
    assert not process.is_running()
    assert events(options)[-1]["action"] == "closed"
    assert list((options.state.path / "gateways").iterdir()) == []


@pytest.mark.parametrize(
    ("change", "words"),
    [({"upstream_dns": ("x",)}, "--upstream-dns 'x'"), ({"upstream_ca": (Path("/none"),)}, "read /none")],
)
def test_an_own_gateways_failure_is_one_sentence(options, cell_network, capfd, change, words):
    with (
        GatewayLink.start(options._replace(**change)) as link,
        pytest.raises(CannotStart, match=words),
    ):
        open_cell(link, REQUEST, cell_network)
    assert capfd.readouterr().err == ""


def test_a_data_path_that_fails_to_load_ends_the_link(lab, options, cell_network, monkeypatch):
    monkeypatch.setattr("outgate.gateway.data_plane.Upstream.make", lambda *_: 1 / 0)
    ours, theirs = socket.socketpair()
    with embedded_gateway(lab, None, listen=None, dns=None, admin=None) as gate, GatewayLink(ours) as link:
        gate.call(gate.inner.cells.take, theirs)
        session = open_cell(link, REQUEST, cell_network).session
        assert select.select([link.lost], [], [], DEADLINE)[0]
        with pytest.raises(GatewayLost, match="gateway failed"):
            close_cell(link, {})
        assert gate.events(session=session, action="revoked")


def test_the_session_of_a_killed_gateway_is_revoked_by_the_next_but_no_other(lab, options, cell_network):
    with GatewayLink.start(options) as killed, GatewayLink.start(options) as living:
        orphan = open_cell(killed, REQUEST, cell_network).session
        open_cell(living, REQUEST, cell_network)
        stream = events(options, session=orphan)[0]["stream"]
        os.kill(events(options, stream=stream, action="opened")[0]["pid"], signal.SIGKILL)
        with pytest.raises(GatewayLost):
            close_cell(killed, {})
        with embedded_gateway(lab, None, state=options.state, admin=None):
            assert [event["session"] for event in events(options, action="revoked")] == [orphan]


def test_an_own_gateway_ends_with_a_killed_supervisor_that_imported_nothing_heavy(options):
    program = (
        "import sys, pathlib; from outgate.runtime.network.gateway_link import *;"
        "from outgate.base.state_dir import StateDir;"
        "link = GatewayLink.start(GatewayOptions(StateDir(pathlib.Path(sys.argv[1])), None, (sys.argv[2],)));"
        "print(*sys.modules, flush=True); input()"
    )
    argv = [sys.executable, "-c", program, options.state.path, addresses.DNS]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as supervisor:
        assert not {"asyncio", "cryptography", "psutil", "dns"} & set(supervisor.stdout.readline().split())
        (process,) = psutil.Process(supervisor.pid).children()
        supervisor.kill()

    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    wait_for(gone, "the gateway to end")
    assert events(options)[-1]["action"] == "closed"


def test_an_own_gateway_starts_without_the_data_path():
    program = "import sys, outgate.cli.internal.run_gateway, outgate.cli.gateway_process; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"mitmproxy", "dns", "dnslib", "h2", "aiohttp", "pydantic", "psutil"} & set(loaded)


def test_only_an_own_gateway_does_without_a_name_server(lab, cell_network, monkeypatch):
    monkeypatch.setattr(
        "outgate.gateway.data_plane.system_upstreams", lambda: system_upstreams(Path(os.devnull))
    )
    with pytest.raises(OutgateError, match="no name server"), embedded_gateway(lab, None, upstream_dns=()):
        pass
    ours, theirs = socket.socketpair()
    own = {"listen": None, "dns": None, "admin": None, "upstream_dns": ()}
    with embedded_gateway(lab, None, **own) as gate, GatewayLink(ours) as link:
        gate.call(gate.inner.cells.take, theirs)
        open_cell(link, REQUEST, cell_network)
        assert look_up(cell_network, "origin.test").answer
