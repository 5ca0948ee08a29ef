"""Relays published ports to the cell's loopback under gVisor, with a static busybox `nc`.

A static program runs in any root. The relays start before the init, as the cell's user and under its seccomp
filter. They have their own process session, so Ctrl-C does not end them.
"""

from collections.abc import Sequence
from pathlib import Path

from outgate.runtime.backends import command, requirements
from outgate.runtime.spec import CannotStart, Published

IN_CELL = "/dev/busybox"  # busybox must be run under this name
_LISTEN = "-" + "l" * 64  # the number of l's is its backlog


def has_static_busybox() -> bool:
    return not (requirements.programs("busybox") or command.interpreter_of(str(requirements.path("busybox"))))


def program() -> Path:
    if not has_static_busybox():
        raise CannotStart(
            "--publish under gVisor needs a static busybox; run `sudo apt-get install busybox-static`."
        )
    return requirements.path("busybox")


def prefix(published: Sequence[Published]) -> tuple[str, ...]:
    """Return the command prefix that starts the relays before the init."""
    if not published:
        return ()
    starts = (
        f"{IN_CELL} setsid {IN_CELL} nc {_LISTEN} -p {each.relay} -e {IN_CELL} nc 127.0.0.1 {each.cell} "
        "</dev/null >/dev/null 2>&1 &"
        for each in published
    )
    return IN_CELL, "sh", "-c", " ".join((*starts, 'exec "$@"')), "sh"
