"""Tracks the other gateways of a fleet: whether they are running, and where they listen.

Each gateway writes a heartbeat twice a second. A peer counts as dead once its heartbeat has not changed over
enough consecutive heartbeats of the reader. So no clocks are compared, and an outage of the store marks no
peer as dead.
"""

import ipaddress
import secrets
from collections.abc import Iterable
from dataclasses import dataclass

import orjson

from outgate.policy.hosts import IPAddress
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.valkey.server import PREFIX, Server
from outgate.sessions.valkey.transactions import decoding

BEAT_SECONDS = 0.5
_DEAD_SECONDS = 10
_FORGOTTEN_SECONDS = 300  # one that has only lost the store still listens
_BEATS, _LISTENERS = f"{PREFIX}beats", f"{PREFIX}listeners"
_LEFT = "left"

type Listener = tuple[IPAddress, int]


@dataclass(slots=True)
class _Peer:
    beat: str | None = None
    silent: float = 0  # seconds
    listeners: tuple[Listener, ...] = ()


class Peers:
    def __init__(self, server: Server, id: str) -> None:
        self._server = server
        self._id = id
        self._peers: dict[str, _Peer] = {}
        self._announced, self._edition = "", ""

    def is_running(self, id: str, spare_seconds: float = 0) -> bool:
        """Return whether a gateway is running.

        An unknown one may just have started, so it gets the same time.
        """
        if id == self._id:
            return True
        peer = self._peers.setdefault(id, _Peer())
        return peer.beat != _LEFT and peer.silent < _DEAD_SECONDS + spare_seconds

    def listeners(self) -> list[Listener]:
        return [one for peer in self._peers.values() if peer.beat != _LEFT for one in peer.listeners]

    async def beat(self, listeners: Iterable[Listener]) -> bool:
        """Write a heartbeat and return whether a peer has just been found dead.

        Call it every BEAT_SECONDS.
        """
        running = list(filter(self.is_running, self._peers))
        try:
            await self._read_peers(await self._announce(listeners))
        except StoreUnavailable:
            for id in running:
                self._peers[id].silent = 0
            raise
        return not all(map(self.is_running, running))

    async def leave(self) -> None:
        await self._server.ask(("HSET", _BEATS, self._id, _LEFT), ("HDEL", _LISTENERS, self._id))

    async def _announce(self, listeners: Iterable[Listener]) -> dict[str, str]:
        text = orjson.dumps(sorted((str(address), port) for address, port in listeners)).decode()
        if text != self._announced:
            self._announced, self._edition = text, secrets.token_hex(4)
        *_, flat = await self._server.ask(
            ("HSET", _LISTENERS, self._id, text),  # each time, since the store may have lost it
            ("HSET", _BEATS, self._id, f"{self._edition} {secrets.token_hex(4)}"),
            ("HGETALL", _BEATS),
        )
        return {id: beat for id, beat in zip(flat[::2], flat[1::2], strict=True) if id != self._id}

    async def _read_peers(self, beats: dict[str, str]) -> None:
        peers = self._peers
        peers |= {id: _Peer() for id in beats.keys() - peers.keys()}
        if moved := [id for id, beat in beats.items() if _edition(beat) != _edition(peers[id].beat)]:
            (texts,) = await self._server.ask(("HMGET", _LISTENERS, *moved))
            with decoding(self._server):
                for id, text in zip(moved, texts, strict=True):
                    found = orjson.loads(text or "[]")
                    peers[id].listeners = tuple((ipaddress.ip_address(at), int(port)) for at, port in found)
        for id, peer in peers.items():
            if (beat := beats.get(id, peer.beat)) == peer.beat:
                peer.silent += BEAT_SECONDS
            else:
                peer.beat, peer.silent = beat, 0
        longest = _FORGOTTEN_SECONDS + self._server.settings.grace
        if gone := [id for id, peer in peers.items() if peer.silent > longest]:
            await self._server.ask(("HDEL", _BEATS, *gone), ("HDEL", _LISTENERS, *gone))
            for id in gone:
                del peers[id]


def _edition(beat: str | None) -> str:
    """Return the part of a heartbeat that changes with the gateway's listeners, which are read only then."""
    return (beat or "").partition(" ")[0]
