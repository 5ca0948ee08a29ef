"""Chooses a back end. `auto` is the strongest that this host can run; a named one has no fallback."""

from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.runtime.backend import Backend, Unavailable
from outgate.runtime.backends.gvisor import Gvisor
from outgate.runtime.backends.namespace import Namespace
from outgate.runtime.spec import CannotStart
from outgate.runtime.vm.backend import LAUNCHERS, MicroVm


def backends(vm_image: Path | None, state: Path | None, *, may_emulate: bool) -> tuple[Backend, ...]:
    """Return every back end, strongest first."""
    machines = (MicroVm(name, vm_image, state, may_emulate=may_emulate) for name in LAUNCHERS)
    return (*machines, Gvisor(), Namespace())


BACKENDS = backends(None, None, may_emulate=False)


def choose(name: str, vm_image: Path | None = None, state: Path | None = None) -> Backend:
    """Return the back end for `--runtime`. Emulation is no security boundary, so `auto` never picks it."""
    known_here = backends(vm_image, state, may_emulate=name != "auto")
    candidates = [backend for backend in known_here if name in ("auto", backend.name)]
    if not candidates:
        known = ", ".join(backend.name for backend in BACKENDS)
        raise OutgateError(f"There is no runtime {name!r}; choose one of auto, {known}.")
    reasons = []
    for backend in candidates:
        unavailable = backend.unavailable()
        if unavailable is None:
            return backend
        reasons.append(_explain(backend, unavailable))
    raise CannotStart(f"The runtime {', and '.join(reasons)}.")


def _explain(backend: Backend, unavailable: Unavailable) -> str:
    fix = f" (fix: {unavailable.fix})" if unavailable.fix else ""
    return f"{backend.name} cannot run here: {unavailable.cause}{fix}"
