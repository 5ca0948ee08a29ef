"""The accept sequence releases what it took, however a listener's handler ends."""

import asyncio
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from outgate.proxy.client.slots import ConnectionSlots
from outgate.proxy.client.socket import ClientLeft
from outgate.proxy.listener.accept import ClientAcceptor
from outgate.proxy.transport.poller import Poller


@pytest.fixture
async def rig():
    slots, pending, poller = ConnectionSlots(1), {}, Poller()
    acceptor = ClientAcceptor(slots, pending, poller, decision_log=None)
    with ExitStack() as stack:

        def accept(handler, source="192.0.2.1"):
            ours, _ = map(stack.enter_context, socket.socketpair())
            return acceptor.accept(ours, source, handler, 60), ours

        yield SimpleNamespace(accept=accept, slots=slots.slots, pending=pending)
    poller.close()


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("ending", [False, ClientLeft(), RuntimeError("a bug"), asyncio.CancelledError()])
async def test_a_socket_that_is_not_passed_on_is_closed_and_its_slot_released(rig, ending, waits, caplog):
    async def handler(client):
        if waits:
            await asyncio.sleep(0)
        if ending:
            raise ending
        return False

    accepted, sock = rig.accept(handler)
    assert (accepted, len(rig.pending), len(rig.slots)) == (True, waits, waits)
    await asyncio.gather(*rig.pending.values(), return_exceptions=True)
    assert (sock.fileno(), rig.pending, rig.slots) == (-1, {}, set())
    assert len(caplog.records) == isinstance(ending, RuntimeError)


async def test_a_socket_that_is_passed_on_keeps_its_slot(rig):
    async def handler(client):
        return True

    accepted, sock = rig.accept(handler)
    assert (accepted, rig.pending, len(rig.slots)) == (True, {}, 1)
    accepted, refused = rig.accept(handler, "192.0.2.2")
    assert not accepted
    assert -1 not in (sock.fileno(), refused.fileno())  # the refused one is still its caller's
