"""Acts on findings: counts each one, journals it, and revokes its session if the operator configured that.

The work runs in a task, after the decision that caused it. `revoked` is recorded only once it is true.
"""

import asyncio
import time
from contextlib import suppress

from outgate.audit.events import Kind
from outgate.audit.findings.finding import Finding, FindingType, Severity
from outgate.audit.findings.settings import FindingSettings, Response
from outgate.audit.findings.traffic_profile import TrafficProfileFile, profile_path
from outgate.audit.findings.watcher import Watcher
from outgate.audit.recorder import Recorder
from outgate.base.state_dir import StateDir
from outgate.policy.decision import refusal
from outgate.policy.model import Reason
from outgate.sessions.errors import NoSuchSession, StoreUnavailable
from outgate.sessions.lifecycle import Lifecycle
from outgate.sessions.session import Session

SWEEP_SECONDS = 0.5
PROFILE_SECONDS = 2
_RETRY_SECONDS = 1
_CLOSING_SECONDS = 2
_REVOKED = refusal(Reason.NO_SESSION, "The session was revoked.")


class FindingResponder:
    def __init__(
        self, settings: FindingSettings, state: StateDir, recorder: Recorder, lifecycle: Lifecycle
    ) -> None:
        self.watcher = Watcher(settings, TrafficProfileFile(profile_path(state)), self._report)
        self.watcher.profile.refresh()
        self._settings = settings
        self._recorder = recorder
        self._lifecycle = lifecycle
        self._tasks: set[asyncio.Task[None]] = set()
        self._publish()

    async def run(self) -> None:
        """Evaluate traffic and reload the traffic profile periodically, until cancelled."""
        looked = time.monotonic()
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            if time.monotonic() - looked >= PROFILE_SECONDS:
                await asyncio.to_thread(self.watcher.profile.refresh)
                looked = time.monotonic()
            self.watcher.sweep()
            self._publish()

    async def close(self) -> None:
        """Evaluate the remaining traffic (all of it, in a short run), and finish pending responses."""
        self.watcher.sweep()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSING_SECONDS)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _publish(self) -> None:
        telemetry, profile = self._recorder.telemetry, self.watcher.profile
        telemetry.detector_faults = self.watcher.faults
        telemetry.baseline_policies, telemetry.baseline_usable = len(profile.policies), profile.usable

    def _report(self, session: Session, finding: Finding) -> None:
        task = asyncio.create_task(self._respond(session, finding))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _respond(self, session: Session, finding: Finding) -> None:
        if self._settings.response(finding.type) is not Response.REVOKE or not finding.revocable:
            self._record(session, finding)
        elif session.id == "default":
            self._record(session, finding, not_revoked="The default session cannot be revoked.")
        else:
            await self._revoke(session, finding)

    async def _revoke(self, session: Session, finding: Finding) -> None:
        outcome: dict[str, object] = {"not_revoked": "The session store failed; revocation is retried."}
        try:
            ended = await self._end(session, finding)
            outcome = {"revoked": True} if ended else {"not_revoked": "The session had already ended."}
            return
        except StoreUnavailable:
            pass
        finally:
            self._record(session, finding, **outcome)
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(StoreUnavailable):
                await self._end(session, finding)
                return

    async def _end(self, session: Session, finding: Finding) -> bool:
        session.bar(_REVOKED)  # exfiltration must stop at once, even if the store is slow or down
        try:
            await self._lifecycle.revoke(session.id, f"finding:{finding.type}")
        except NoSuchSession:
            return False
        return True

    def _record(self, session: Session, finding: Finding, **outcome: object) -> None:
        self._recorder.telemetry.findings[finding.type] += 1
        if finding.type is FindingType.SECRET_LEAK and finding.severity is Severity.HIGH:
            self._recorder.telemetry.known_secret_leaks += 1
        fields: dict[str, object] = {
            "finding": finding.type,
            "severity": finding.severity,
            "detail": finding.detail,
            "host": finding.host or None,
            "evidence": finding.evidence,
            "policy": session.policy.digest,
            "policy_name": session.policy.name,
            "labels": dict(session.labels) or None,
        }
        self._recorder.note(Kind.FINDING, session, fields | outcome)
