"""Takes cells from supervisors: one link, one session, one capture.

The session's token is thrown away, so only the cell's sockets can speak for it. It is revoked however the
link ends; if the gateway is killed first, by the next that looks. Only our own user, or root, may attach.
"""

import asyncio
import logging
import os
import pwd
import re
import select
import socket
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from outgate import unix
from outgate.audit.denials import DenialTally
from outgate.audit.events import Kind
from outgate.capabilities import explained
from outgate.cell_protocol import ATTACHED, CellRequest, OpenCell, Report
from outgate.config import Config
from outgate.control.approval_notices import telling
from outgate.control.attach_wire import LONGEST_TTL, LinkEnd, read_exit_fields, read_request
from outgate.control.revocation_notice import telling_of_end
from outgate.control.run_api import on_demand
from outgate.errors import OutgateError
from outgate.listening import first_ready
from outgate.policy.loader import parse_policy
from outgate.policy.rules import Policy
from outgate.policy.verdicts import Mode
from outgate.proxy.environment import trust_files
from outgate.sessions.errors import NoSuchSession, SessionError, StoreUnavailable
from outgate.sessions.lifecycle import NewSession
from outgate.sessions.session import Session
from outgate.state import StateDir
from outgate.watchdog import essential_task

if TYPE_CHECKING:
    from outgate.gateway import Gateway

log = logging.getLogger(__name__)

type _Sockets = tuple[socket.socket, socket.socket, socket.socket]

_ACTOR = re.compile(r"run:([0-9a-f]{16})")  # with the id of the gateway that has the cell
_SWEEP_SECONDS = 30
_PAUSE_SECONDS = 0.1
_SETTLE_SECONDS = 0.003
_SETTLE_TURNS = 160


class AttachServer:
    def __init__(self, gateway: "Gateway", state: StateDir, config: Config, gateway_id: str) -> None:
        self._gateway = gateway
        self._state = state
        self._config = config
        self._actor = f"run:{gateway_id}"
        self._tasks: set[asyncio.Task[None]] = set()
        self._trust: tuple[Path, Path] | None = None
        self._trust_of: object = None  # the CA that they were written for
        self._closing = False

    def listen(self, listener: socket.socket) -> None:
        self._tasks.add(essential_task("Accepting cells", self._accept(listener)))

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            await first_ready([listener], _SWEEP_SECONDS)
            try:
                _ = self.take(listener.accept()[0])
            except OSError:  # out of descriptors, and the listener stays readable
                await asyncio.sleep(_PAUSE_SECONDS)

    def take(self, link: socket.socket) -> asyncio.Task[None]:
        """The task ends with the link."""
        task = asyncio.Task(self._serve(link), loop=asyncio.get_running_loop(), eager_start=True)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        self._closing = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def revoke_orphans(self) -> None:
        """End the sessions of cells whose gateway was killed."""
        roster = self._gateway.roster
        for creator in list(roster.creators):
            with suppress(OutgateError):  # the register cannot be read, so nobody is known to be dead
                if (made := _ACTOR.fullmatch(creator)) and not self._gateway.holds_cells(made[1]):
                    for id in [id for id, live in roster.live.items() if live.record.created_by == creator]:
                        await self._revoke(id)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            await self.revoke_orphans()

    async def _serve(self, link: socket.socket) -> None:
        with link, ExitStack() as held, suppress(ConnectionError, TimeoutError):
            end = LinkEnd(link, held)
            try:
                report = await self._host(end, link)
            except (OutgateError, SessionError, StoreUnavailable) as error:
                await end.send("error", explained(str(error)))
            except (ConnectionError, TimeoutError):
                raise
            except Exception:
                log.exception("A cell could not be served, so it has no network.")
                await end.send("error", "The gateway failed while it had the cell; look at its messages.")
            else:
                await end.send("report", asdict(report))

    async def _host(self, end: LinkEnd, link: socket.socket) -> Report:
        if (uid := unix.peer_uid(link)) not in (0, os.geteuid()):
            raise OutgateError(
                "That gateway belongs to another user; start your own, or leave out --gateway."
            )
        request = read_request(await end.receive("open"))
        sockets = end.sockets()
        if self._gateway.draining:
            raise OutgateError("The gateway is stopping; start it again, or leave out --gateway.")
        if request.published:
            self._config.refuse_publishing()
        policy = await asyncio.to_thread(_policy, request)
        self._gateway.secrets.check(policy)
        tally, trust, root = DenialTally(), self._trust, self._gateway.authority.root
        if trust is None or root is not self._trust_of or not all(map(os.path.exists, trust)):
            trust = await asyncio.to_thread(trust_files, self._state, root.trusted_der)
            self._trust, self._trust_of = trust, root
        async with self._session(request, policy, uid, tally) as (session, outcome):
            opened = OpenCell(session.id, *trust, session.dry_run, self._gateway.secrets.env(policy))
            with telling(link, self._gateway.approvals, session, self._state), ExitStack() as held:
                if request.published or request.runtime == ATTACHED:
                    lost = "the published ports are closed" if request.published else "the network is gone"
                    held.enter_context(telling_of_end(link, session, lost))
                if self._gateway.proxy is None:
                    run_folder = self._state.path / "runs" / os.path.basename(request.run_id)
                    held.enter_context(on_demand(run_folder, self._gateway.serve_admin))
                outcome |= await self._carry(end, opened, session, sockets, request)
        return tally.report()

    @asynccontextmanager
    async def _session(
        self, request: CellRequest, policy: Policy, uid: int, tally: DenialTally
    ) -> AsyncIterator[tuple[Session, dict[str, object]]]:
        """The session, and the fields of its `ended` event to fill in."""
        recorder = self._gateway.recorder
        new = NewSession(policy, min(request.ttl or LONGEST_TTL, LONGEST_TTL), request.labels)
        session = (await self._gateway.lifecycle.create(new, self._actor))[0].session
        cell = {
            "run_id": request.run_id,
            "runtime": request.runtime,
            "user": _user_name(uid),
            "uid": uid,
            "executable": request.executable,
            "labels": dict(request.labels) or None,
            "published": list(request.published) or None,
        }
        outcome: dict[str, object] = {}
        recorder.tallies[session.id] = tally
        recorder.note(Kind.CELL, session, {"action": "started", **cell})
        try:
            yield session, outcome
        except BaseException as error:
            gone = isinstance(error, ConnectionError)
            cause = "gateway stopped" if self._closing else "supervisor left" if gone else "link failed"
            outcome["detail"] = f"The {cause} before the cell's end was reported."
            raise
        finally:
            del recorder.tallies[session.id]
            recorder.note(Kind.CELL, session, outcome | cell | {"action": "ended"})
            await self._revoke(session.id)

    async def _carry(
        self, end: LinkEnd, opened: OpenCell, session: Session, sockets: _Sockets, request: CellRequest
    ) -> dict[str, object]:
        """Serve the cell's traffic until the supervisor reports its exit.

        A run's own gateway loads its data path while the cell starts. Until then the cell's first packets
        wait in the kernel; if loading fails, they are never read and the link ends.
        """
        gateway = self._gateway
        capture = gateway.capture(session, *sockets, request.pool) if gateway.loaded else None
        closing = asyncio.create_task(end.receive("close"))
        loading = asyncio.create_task(gateway.load())
        try:
            await end.send("opened", asdict(opened))
            if capture is None:
                await asyncio.wait([closing, loading], return_when=asyncio.FIRST_COMPLETED)
                if not closing.done() or _pending(sockets):
                    await loading
                    capture = gateway.capture(session, *sockets, request.pool)
            try:
                return read_exit_fields(await closing)
            finally:
                if capture is not None and not self._closing:
                    await _settle(sockets)
        finally:
            for task in (closing, loading):
                task.cancel()
            if capture is not None:
                capture.close()
            await asyncio.gather(closing, loading, return_exceptions=True)

    async def _revoke(self, id: str) -> None:
        try:
            with suppress(NoSuchSession):  # it has expired, or an operator was first
                await self._gateway.lifecycle.revoke(id, self._actor)
        except StoreUnavailable as error:
            log.error("%s No cell can use the session %s.", error, id)


def _policy(request: CellRequest) -> Policy:
    policy = parse_policy(request.policy, "the cell's policy")
    if request.dry_run:
        return policy.changed(mode=Mode.DRY_RUN)
    return policy


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _pending(sockets: _Sockets) -> bool:
    waiting = select.poll()
    for sock in sockets:
        if sock.fileno() >= 0:
            waiting.register(sock, select.POLLIN)
    return bool(waiting.poll(0))


async def _settle(sockets: _Sockets) -> None:
    """Let the cell's last attempts be read and decided, so that they are on record."""
    for _ in range(_SETTLE_TURNS):
        waited = _pending(sockets)
        await asyncio.sleep(_SETTLE_SECONDS)
        if not waited:
            return
