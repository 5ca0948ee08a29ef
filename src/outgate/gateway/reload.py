"""Follows a policy file. A new policy replaces the old one whole; a bad one is only reported.

A gateway's baselines: read before anything is served, and then followed as its policy is.

Follows the files of a given CA. Sound ones replace the signer and the trust set; others are reported.
"""

import asyncio
import json
import logging
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from cryptography import x509

from outgate.audit.events import Kind
from outgate.audit.recorder import Recorder
from outgate.base.errors import OutgateError
from outgate.base.state_dir import StateDir, write_atomically
from outgate.ca.client_env import publish_given
from outgate.ca.external import load_given
from outgate.ca.leaf import Authority
from outgate.ca.root import Root, extension
from outgate.config import Config
from outgate.config.baselines import load_baseline, load_baselines
from outgate.config.ca import CaFiles
from outgate.policy.baselines import Origin
from outgate.policy.loader import load_policy
from outgate.policy.rules import Policy
from outgate.secrets.catalog import Catalog
from outgate.sessions.session import Baselines, Session

if TYPE_CHECKING:
    from outgate.audit.shadow import Shadow


log = logging.getLogger(__name__)

DRY_RUN_NOTICE = "Dry-run: what no allow rule covers is let through, and recorded as would_deny."

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 1
_RETRY_LOADS = 20  # a large policy is retried only after the time of this many loads
_FILE_CLOCK_LAG_NS = 20_000_000

type _Stamp = tuple[tuple[int, ...] | None, ...]


class Follower(ABC):
    """Decides when to read the file again. A subclass says what becomes of the policy."""

    _KEPT: str  # what the log says of a rejected file

    def __init__(self, path: Path, policy: Policy, read_ns: int) -> None:
        """`read_ns` is the time just before `policy` was read."""
        self._path = path
        self._asked = asyncio.Event()
        self._files = policy.files
        self._tried = stamps(self._files)  # the files as they were at the last attempt
        self._cause: str | None = None  # why that was rejected
        self._retry_at = math.inf
        if any(not stamp or stamp[-1] > read_ns - _FILE_CLOCK_LAG_NS for stamp in self._tried):
            self._retry_at = 0  # it may have been saved again while the gateway started
        self._note("loaded")

    @property
    def rejected(self) -> bool:
        """Whether the file was refused at the last attempt, so that an older policy stands."""
        return self._cause is not None

    def ask(self) -> None:
        """Read the file now, changed or not."""
        self._asked.set()

    async def follow(self) -> None:
        previous = self._tried
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _POLL_SECONDS)
            current, asked = stamps(self._files), self._asked.is_set()
            self._asked.clear()
            # A change must have settled: a file saved halfway may hold its allow rules and not yet its deny.
            if asked or (
                current == previous and (current != self._tried or time.monotonic() > self._retry_at)
            ):
                await self._reload(current, asked=asked)
                current = stamps(self._files)
            previous = current

    async def _reload(self, before: _Stamp, *, asked: bool) -> None:
        began = time.monotonic()
        news, self._tried = asked or before != self._tried, before
        try:
            policy = await self._load()
        except Exception as error:
            # The fault may be in a newly included file, which is not watched, or a shortage that passes.
            self._retry_at = time.monotonic() + max(_RETRY_SECONDS, _RETRY_LOADS * (time.monotonic() - began))
            self._reject(error, again=news)
            return
        self._files = policy.files
        settled = stamps(self._files) == before  # or a file is new to us, or changed as it was read
        self._retry_at = math.inf if settled else 0
        if settled or asked:
            self._adopt(policy, asked=asked)

    def _reject(self, error: Exception, *, again: bool) -> None:
        foreseen = isinstance(error, OutgateError)
        cause = str(error) if foreseen else f"{self._path} could not be read."
        if again or cause != self._cause:
            log.error("%s %s", self._KEPT, cause, exc_info=None if foreseen else error)
            self._note("rejected", cause)
        self._cause = cause

    @abstractmethod
    async def _load(self) -> Policy: ...

    @abstractmethod
    def _adopt(self, policy: Policy, *, asked: bool) -> None: ...

    @abstractmethod
    def _note(self, action: str, detail: str | None = None) -> None: ...


class Reloader(Follower):
    _KEPT = "The old policy stays in force."

    def __init__(
        self, path: Path, session: Session, recorder: Recorder, read_ns: int, secrets: Catalog
    ) -> None:
        self._secrets = secrets
        self._session = session
        self._recorder = recorder
        super().__init__(path, session.policy, read_ns)

    async def _load(self) -> Policy:
        policy = await asyncio.to_thread(load_policy, self._path)
        self._secrets.check(policy)
        return policy

    def _adopt(self, policy: Policy, *, asked: bool) -> None:
        session = self._session
        changed, was_dry_run = policy.digest != session.policy.digest, session.dry_run
        mended, self._cause = self._cause is not None, None
        session.replace_policy(policy)
        if changed or mended:
            self._secrets.republish(policy)
            self._note("reloaded")
        if changed or mended or asked:
            log.info("Reloaded %s: %s.", self._path, f"now {policy.digest}" if changed else "nothing changed")
        if session.dry_run and not was_dry_run:
            log.warning(DRY_RUN_NOTICE)

    def _note(self, action: str, detail: str | None = None) -> None:
        policy = self._session.policy
        mode = "dry-run" if self._session.dry_run else "enforce"
        fields = {"action": action, "policy": policy.digest, "name": policy.name, "mode": mode}
        self._recorder.note(Kind.POLICY, self._session, {**fields, "file": str(self._path), "detail": detail})


class ShadowReloader(Follower):
    _KEPT = "The old shadow policy stays."

    def __init__(self, path: Path, shadow: "Shadow", recorder: Recorder, read_ns: int) -> None:
        self._shadow = shadow
        self._recorder = recorder
        super().__init__(path, shadow.policy, read_ns)

    async def _load(self) -> Policy:
        return await asyncio.to_thread(self._shadow.load, self._path)

    def _adopt(self, policy: Policy, *, asked: bool) -> None:
        changed = policy.digest != self._shadow.policy.digest
        mended, self._cause = self._cause is not None, None
        self._shadow.replace_policy(policy)
        if changed or mended:
            self._note("reloaded")
        if changed or mended or asked:
            log.info("Reloaded %s: %s.", self._path, f"now {policy.digest}" if changed else "nothing changed")

    def _note(self, action: str, detail: str | None = None) -> None:
        """Without `policy` and `name`, so that no reader takes it for a policy in force."""
        fields = {"action": f"shadow_{action}", "shadow_policy": self._shadow.policy.digest, "detail": detail}
        self._recorder.note(Kind.POLICY, None, {**fields, "file": str(self._path)})


def stamps(files: Iterable[Path]) -> _Stamp:
    def stamp(path: Path) -> tuple[int, ...] | None:
        try:
            status = path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return tuple(map(stamp, files))


class FollowedBaselines(Baselines):
    def __init__(self, config: Config) -> None:
        self._notice: Path | None = None
        super().__init__(load_baselines(config))

    def followers(self, recorder: Recorder, read_ns: int) -> list[Follower]:
        return [_Reloader(self, origin, recorder, read_ns, self._republish) for origin in self.by_origin]

    def publish(self, notice: Path) -> None:
        """List their files there, so that `outgate run` keeps a cell from changing them."""
        self._notice = notice
        files = [str(path) for each in self.by_origin.values() for path in each.policy.files]
        try:
            notice.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(notice, json.dumps(files).encode())
        except OSError as error:
            raise OutgateError(f"{notice} cannot be written ({error.strerror}); make room there.") from None

    def _republish(self) -> None:
        try:
            if self._notice is not None:
                self.publish(self._notice)
        except OutgateError as error:
            log.error("%s", error)


class _Reloader(Follower):
    _KEPT = "The old baseline stays in force."

    def __init__(
        self,
        baselines: Baselines,
        origin: Origin,
        recorder: Recorder,
        read_ns: int,
        adopted: Callable[[], None],
    ) -> None:
        self._baselines = baselines
        self._baseline = baselines.by_origin[origin]
        self._recorder = recorder
        self._adopted = adopted
        super().__init__(self._baseline.path, self._baseline.policy, read_ns)

    async def _load(self) -> Policy:
        return (await asyncio.to_thread(load_baseline, self._baseline.origin, self._path)).policy

    def _adopt(self, policy: Policy, *, asked: bool) -> None:
        changed = policy.digest != self._baseline.policy.digest
        mended, self._cause = self._cause is not None, None
        self._baseline = replace(self._baseline, policy=policy)
        self._baselines.replace(self._baseline)
        self._adopted()
        if changed or mended:
            self._note("reloaded")
        if changed or mended or asked:
            log.info("Reloaded %s: %s.", self._path, f"now {policy.digest}" if changed else "nothing changed")

    def _note(self, action: str, detail: str | None = None) -> None:
        """Without `policy` and `name`, so that no reader takes it for a session's own."""
        policy = self._baseline.policy
        fields = {"action": f"baseline_{action}", "baseline": self._baseline.origin, "mode": policy.mode}
        fields |= {"baseline_policy": policy.digest, "file": str(self._path)}
        self._recorder.note(Kind.POLICY, None, {**fields, "detail": detail})


_CA_POLL_SECONDS = 0.5
_CA_RETRY_SECONDS = 10  # a certificate may become valid, or a shortage of descriptors pass
_REMINDER_SECONDS = 24 * 3600
_NOTICE = timedelta(days=30)


class FollowedCa:
    def __init__(self, files: CaFiles, publish_in: StateDir | None) -> None:
        """Raises OutgateError. `publish_in` is where `outgate env` is to find the trust set."""
        self._files = files
        self._state = publish_in
        self._asked = asyncio.Event()
        self._tried = stamps(files.paths)
        self._cause: str | None = None  # why that attempt was rejected
        self._retry_at = math.inf
        self.authority = Authority(self._load(), time.time)
        self._publish(self.authority.root)
        self._advise()

    def ask(self) -> None:
        """Read the files now, changed or not."""
        self._asked.set()

    async def follow(self) -> None:
        previous = self._tried
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), _CA_POLL_SECONDS)
            current, asked = stamps(self._files.paths), self._asked.is_set()
            self._asked.clear()
            # A change must have settled: a file that is being written can pass for a shorter list.
            due = current == previous and (current != self._tried or time.monotonic() > self._retry_at)
            previous = current
            if asked or due:
                self._tried, self._retry_at = current, math.inf
                await self._reload(asked=asked)
            if time.monotonic() > self._advise_at:
                self._advise()

    async def _reload(self, *, asked: bool) -> None:
        try:
            root = await asyncio.to_thread(self._load)
            if stamps(self._files.paths) != self._tried:
                return
            self._publish(root)
        except Exception as error:
            foreseen = isinstance(error, OutgateError)
            cause = str(error) if foreseen else "Its files could not be read."
            if asked or cause != self._cause:
                log.error("The old CA stays in use. %s", cause, exc_info=not foreseen)
            self._cause, self._retry_at = cause, time.monotonic() + _CA_RETRY_SECONDS
            return
        old, mended, self._cause = self.authority.root, self._cause is not None, None
        if (root.chain, root.trusted) != (old.chain, old.trusted) or asked or mended:
            self.authority.adopt(root)
            signer = root.certificate.subject.rfc4514_string()
            log.info(
                "Reloaded the CA: %r signs, and clients are given %d to trust.", signer, len(root.trusted)
            )
            self._advise()

    def _load(self) -> Root:
        files = self._files
        return load_given(files.certificate, files.key, files.also_trust, datetime.now(UTC))

    def _publish(self, root: Root) -> None:
        if self._state is not None:
            publish_given(self._state, root.trusted_der)

    def _advise(self) -> None:
        self._advise_at = time.monotonic() + _REMINDER_SECONDS
        chain, path = self.authority.root.chain, self._files.certificate
        if (end := min(one.not_valid_after_utc for one in chain)) < datetime.now(UTC) + _NOTICE:
            log.warning("The CA in %s is valid only until %s; rotate it.", path, f"{end:%Y-%m-%d}")
        if not all(extension(one, x509.KeyUsage) for one in chain):
            log.warning("The CA in %s has no keyUsage, so Python 3.13 and later will refuse it.", path)
