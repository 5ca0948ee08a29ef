"""Faults in the gateway's own code: a loop or thread that dies, and a recheck or cut that raises."""

import asyncio
import contextlib
import socket
import threading

import httpx
import pytest

from outgate.base import cell_protocol
from outgate.base.watchdog import GatewayFailed, Watchdog, essential_task
from outgate.proxy.admitted import Admitted
from outgate.runtime.network.gateway_link import Notices
from tests.gateway.fleet.members import OPEN, create, revoke, status
from tests.lab.embedded import embedded_gateway
from tests.lab.gateway import Gateway
from tests.lab.tunnels import TUNNELLED, is_cut, open_tunnel, works
from tests.lab.waiting import DEADLINE, wait_for
from tests.mitmproxy_addon.running import Mitmproxy

_SABOTAGE = """
import os, pkgutil
owner = pkgutil.resolve_name({owner!r})
real = getattr(owner, {method!r})
def broken(*args):
    if os.path.exists({trigger!r}):
        raise RuntimeError("sabotaged")
    return real(*args)
setattr(owner, {method!r}, broken)
"""


@contextlib.contextmanager
def sabotaged(lab, directory, target, *flags, kind=Gateway):
    """Give a gateway, and a file. The method `target` raises for as long as that file exists."""
    owner, _, method = f"outgate.{target}".rpartition(".")
    trigger = directory / "trigger"
    (directory / "sitecustomize.py").write_text(
        _SABOTAGE.format(owner=owner, method=method, trigger=str(trigger))
    )
    gate = kind(directory, lab.ca, OPEN, *flags, env={"PYTHONPATH": str(directory)})
    try:
        yield gate, trigger
    finally:
        gate.kill()


@pytest.mark.parametrize(
    "target",
    [
        pytest.param("sessions.store_health.StoreHealth.review", id="loop"),
        pytest.param("audit.journal.writer.Journal._sync_segments", id="thread"),
    ],
)
def test_a_gateway_ends_when_background_work_dies(lab, tmp_path, target):
    with (
        sabotaged(lab, tmp_path, target) as (gate, trigger),
        open_tunnel(gate, create(gate, TUNNELLED)) as tunnel,
    ):
        assert works(tunnel)
        trigger.touch()
        assert gate.process.wait(2 * DEADLINE) == 1
        assert is_cut(tunnel)
        assert "failed, so all traffic is refused" in gate.stderr and "sabotaged" in gate.stderr


def test_a_stock_mitmproxy_ends_with_its_gateway(lab, tmp_path):
    with sabotaged(lab, tmp_path, "sessions.store_health.StoreHealth.review", kind=Mitmproxy) as (
        gate,
        trigger,
    ):
        assert status(gate, None) == 200
        trigger.touch()
        gate.process.wait(2 * DEADLINE)
        gate.wait_for_stderr("failed, so all traffic is refused")  # either of two loops may call it first


def test_a_worker_whose_loop_dies_is_replaced(lab, tmp_path):
    with sabotaged(lab, tmp_path, "gateway.workers.worker.Worker._replicate", "--workers", "2") as (
        gate,
        trigger,
    ):
        with open_tunnel(gate, create(gate, TUNNELLED)) as tunnel:
            assert works(tunnel)
            trigger.touch()
            wait_for(lambda: is_cut(tunnel), "the tunnel to be cut")
        gate.wait_for_stderr("has died. The background loop Worker._replicate_forever failed.")
        trigger.unlink()
        wait_for(lambda: status(gate, None) == 200, "a new worker", 3 * DEADLINE)


def test_a_gateway_that_cannot_cut_a_tunnel_ends(lab, tmp_path):
    with sabotaged(lab, tmp_path, "proxy.tunnel.Tunnel.cut") as (gate, trigger):
        with open_tunnel(gate, session := create(gate, TUNNELLED)) as tunnel:
            assert works(tunnel)
            trigger.touch()
            with contextlib.suppress(httpx.TransportError):
                gate.api("DELETE", f"/v1/sessions/{session['id']}")
            assert gate.process.wait(2 * DEADLINE) == 1
            assert is_cut(tunnel)
        assert "Cutting a connection failed" in gate.stderr


def test_traffic_is_refused_from_the_failure_until_the_end(lab, monkeypatch):
    monkeypatch.setattr("outgate.base.watchdog._EXIT_SECONDS", 3600)  # this process is the test run
    with embedded_gateway(lab, OPEN) as gate, open_tunnel(gate, session := create(gate, TUNNELLED)) as tunnel:
        assert works(tunnel) and status(gate, None) == 200
        watchdog = gate.inner._watchdog
        watchdog.closing = True  # as if its cleanup were slow
        watchdog.fail("A loop failed.")
        wait_for(lambda: is_cut(tunnel), "the tunnel to be cut")
        assert 200 not in (status(gate, one) for one in (None, session, create(gate)))
        assert "A loop failed." in gate.api("GET", "/readyz").json()["detail"]
        watchdog.fault = None


@pytest.mark.parametrize("change", ["revoked", "expired", "narrowed"])
def test_traffic_whose_recheck_raises_is_cut(lab, monkeypatch, change):
    with embedded_gateway(lab, OPEN) as gate:
        session, other = create(gate, TUNNELLED, ttl=100), create(gate, TUNNELLED)
        with open_tunnel(gate, session) as tunnel, open_tunnel(gate, other) as bystander:
            assert works(tunnel)
            monkeypatch.setattr(Admitted, "recheck", lambda _: 1 / 0)
            if change == "revoked":
                revoke(gate, session)
            elif change == "expired":
                clock = gate.inner.registry.clock
                monkeypatch.setattr(gate.inner.registry._deadlines, "_clock", lambda: clock() + 200)
            else:
                gate.api("PUT", f"/v1/sessions/{session['id']}/policy", json={"policy": "version: 1"})
            wait_for(lambda: is_cut(tunnel), "the tunnel to be cut")
            assert works(bystander) and "so it is cut" in gate.stderr


async def test_a_stray_cancellation_is_a_failure_and_an_asked_one_is_not():
    async def wait(awaited):
        await awaited

    loop, refused = asyncio.get_running_loop(), []
    with Watchdog(lambda: refused.append(True)):
        asked = essential_task("One", wait(loop.create_future()))
        await asyncio.sleep(0)
        asked.cancel()
        await asyncio.wait([asked])
    assert not refused
    (stray := loop.create_future()).cancel()
    with pytest.raises(GatewayFailed, match="Two failed"), Watchdog(lambda: refused.append(True)):
        await essential_task("Two", wait(stray))
    assert refused


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("error", [BrokenPipeError, RuntimeError])
def test_a_supervisor_that_cannot_print_a_notice_still_closes_its_ports(error):
    def say(_):
        raise error

    ours, theirs = socket.socketpair()
    with ours, theirs:
        before, notices, ended = set(threading.enumerate()), Notices(ours), threading.Event()
        notices.on_end = ended.set
        theirs.sendall(cell_protocol.encode("notice", {"text": "A request waits."}))
        theirs.sendall(cell_protocol.encode("notice", {"text": "It has ended.", "ended": True}))
        notices.start(say)
        assert ended.wait(DEADLINE)
        theirs.close()
        for thread in set(threading.enumerate()) - before:
            thread.join(DEADLINE)
