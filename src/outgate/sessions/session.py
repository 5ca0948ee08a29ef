"""A live session: the policies that its traffic must pass, and the traffic that depends on them.

The baselines in force in one gateway, and the sessions that must meet a new one.

The names that a rule's `loopback` gives to a service of the gateway's host.

Such a name is never looked up, on any port. Its address is vetted like any other, so each policy over the
session must open it, and the gateway's own listeners stay closed.
"""

import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

from outgate.base.watchdog import essential
from outgate.policy.address_guard import Guard
from outgate.policy.decision import Decision, refusal
from outgate.policy.hosts import Host, IPAddress
from outgate.policy.layers import Layer, check_address, decide, stack
from outgate.policy.leaks import DEFAULT_LEAKS, strictest
from outgate.policy.model import Destination, Reason
from outgate.policy.rules import Policy

if TYPE_CHECKING:
    from outgate.policy.baselines import Baseline


class Baselines:
    def __init__(self, baselines: "Sequence[Baseline]") -> None:
        self.by_origin = {baseline.origin: baseline for baseline in baselines}
        self.roots: weakref.WeakSet[Session] = weakref.WeakSet()  # children get them through their root

    def replace(self, baseline: "Baseline") -> None:
        """All traffic meets it at once, and what it refuses is cut."""
        self.by_origin[baseline.origin] = baseline
        for session in list(self.roots):
            session.replace_policy(session.policy)


log = logging.getLogger(__name__)

_UNDECIDED = refusal(Reason.INTERNAL_ERROR, "The gateway failed while deciding.")


class Traffic(Protocol):
    """Something open that an earlier decision let through."""

    def recheck(self) -> None:
        """Decide again, and cut it if it no longer passes."""

    def abort(self, why: Decision) -> None:
        """Cut it without deciding."""


class Session:
    def __init__(
        self,
        id: str,
        policy: Policy,
        guard: Guard,
        *,
        dry_run: bool = False,
        ceiling: Policy | None = None,
        parent: "Session | None" = None,
        labels: Mapping[str, str] | None = None,
        baselines: Baselines | None = None,
    ) -> None:
        self.id = id
        self.labels = labels or {}
        self.policy = policy
        self.parent = parent
        self.children: set[Session] = set()
        self.traffic: set[Traffic] = set()
        self.idle: set[Traffic] = set()  # connections that are kept between requests
        self.barred: Decision | None = parent.barred if parent else None  # the answer to everything, if set
        self.layers: tuple[Layer, ...] = ()  # its own first; replaced, never changed
        self.leaks = DEFAULT_LEAKS  # the strictest of its layers
        self._baselines = baselines
        self._guard = guard
        self._dry_run = dry_run
        self._ceiling = ceiling
        if parent is not None:
            parent.children.add(self)
        elif baselines is not None:
            baselines.roots.add(self)
        self._stack_layers()

    @property
    def dry_run(self) -> bool:
        return self.layers[0].dry_run

    @property
    def terms(self) -> object:
        """While this is equal, so are its decisions and vettings. It keeps no policy alive."""
        return self._stacking, self._guard.edition, self.barred

    def descends_from(self, other: "Session") -> bool:
        return self is other or (self.parent is not None and self.parent.descends_from(other))

    def decide(self, destination: Destination) -> Decision:
        """With several layers, `parts` holds the decision of each. A fault on the way is a denial."""
        if self.barred is not None:
            return self.barred
        try:
            made: Decision | None = decide(self.layers, destination, self._guard)
            return _UNDECIDED if made is None else made
        except Exception:
            log.exception("A decision failed, so the traffic was refused.")
            return _UNDECIDED

    def check_address(self, decision: Decision, address: IPAddress, port: int | None) -> Decision | None:
        """The refusal of an address that a name resolved to, or None if `decision` may use it."""
        try:
            return check_address(self.layers, decision, address, port, self._guard)
        except Exception:
            log.exception("An address could not be vetted, so it was refused.")
            return _UNDECIDED

    def replace_policy(self, policy: Policy) -> None:
        self.policy = policy
        with essential("Applying a policy"):  # or the old one would go on deciding
            for session in self.family():
                session._stack_layers()
                session._recheck()

    def bar(self, why: Decision | None) -> None:
        """Refuse everything of this session and its descendants, and cut what is open. None lifts that."""
        for session in self.family():
            if session.barred is None or session.barred.reason is not Reason.NO_SESSION:  # an ending is final
                session.barred = why
            session._recheck()

    def family(self) -> "list[Session]":
        """This session and its descendants, parents first."""
        family = [self]
        for session in family:
            family += session.children
        return family

    def _stack_layers(self) -> None:
        parent, baselines = self.parent, self._baselines
        self.layers = stack(
            self.policy,
            session=self.id,
            dry_run=self._dry_run,
            ceiling=self._ceiling,
            inherited=parent.layers if parent else (),
            baselines=baselines.by_origin.values() if baselines and not parent else (),
        )
        self._stacking = object()
        self.leaks = strictest([layer.policy.leaks for layer in self.layers])

    def _recheck(self) -> None:
        for traffic in (*self.traffic, *self.idle):
            try:
                traffic.recheck()
            except Exception:
                log.exception("Open traffic could not be checked again, so it is cut.")
                with essential("Cutting a connection"):
                    traffic.abort(self.barred or _UNDECIDED)


def names_loopback(session: Session, host: Host) -> bool:
    for layer in session.layers:  # noqa: SIM110 - a generator would cost every request more
        if host.text in layer.policy.loopback_names:
            return True
    return False
