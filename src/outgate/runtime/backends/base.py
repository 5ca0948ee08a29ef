"""What a runtime must offer to hold a cell.

Nothing here assumes a shared file system. A back end is handed a tree that it may mount or copy, and names
afterwards the folder from which declared outputs are checked and copied out.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from outgate.runtime.spec import CellSpec


class Unavailable(NamedTuple):
    """Why something cannot run on this host."""

    cause: str
    fix: str | None = None  # a command


class Rootfs(NamedTuple):
    """All the files that a cell sees, mounted in the supervisor's private mount namespace."""

    root: Path  # has empty /proc, /dev and /sys; what is read-only is so on the host's side
    cwd: str  # the workspace, as the cell names it
    env: Mapping[str, str]  # PATH, HOME, the CA variables and the like
    workspace: Path  # the same folder as `cwd`, as the supervisor names it
    host_uid: int  # who the cell's user must be on the host to own its files, as the supervisor counts
    host_gid: int


class Launch(NamedTuple):
    id: str
    spec: CellSpec
    view: Rootfs
    network: int  # a descriptor of the cell's network namespace
    directory: Path  # private scratch space, removed with the run
    streams: tuple[int, int, int]  # stdin, stdout and stderr
    terminal: bool  # one or more is a pseudo-terminal of the cell's own, to be its controlling one
    confine: Callable[[], None]  # puts the calling process under the cell's resource limits


class Running(Protocol):
    @property
    def exited(self) -> int:
        """A descriptor that becomes readable when the command has ended."""

    def signal(self, number: int) -> None:
        """Send a signal to the command."""

    def kill(self) -> None:
        """End every process of the cell."""

    def wait(self) -> int:
        """The command's status, 128 + N for signal N, once nothing of the cell runs. Raises CannotStart."""

    def outputs(self) -> Path:
        """The cell's workspace after `wait`. Its content is untrusted."""


class Report(NamedTuple):
    """What the host cannot see for itself of a cell with its own kernel."""

    started: bool = True
    error: str | None = None
    limit: str | None = None  # that fired, as the guest tells it
    refused: tuple[tuple[str, str], ...] = ()  # each change to the workspace that was not made, and why


@runtime_checkable
class Boots(Protocol):
    """A running cell whose command starts only after a boot, which has a time limit of its own."""

    booted: int  # a descriptor that becomes readable when the boot is over, well or not

    def report(self) -> Report:
        """After `wait`."""


class Backend(Protocol):
    name: str
    raises_sigpipe: bool  # a write to a standard stream whose reader has left raises it in the cell
    own_processes: int | None  # its share of a host limit on processes; None if it enforces that limit itself

    @property
    def remark(self) -> str | None:
        """What a cell must do without on this host."""

    def unfit(self) -> Unavailable | None:
        """Cheap enough for every run."""

    def start(self, launch: Launch) -> Running:
        """The cell must die with the calling process, however that ends. Raises CannotStart."""
