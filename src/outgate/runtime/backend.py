"""The interface that every runtime back end implements.

It does not assume a shared file system. A back end gets a rootfs that it may mount or copy. Afterwards it
names the directory from which the declared outputs are checked and copied out.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from outgate.runtime.spec import CellSpec


class Unavailable(NamedTuple):
    """The reason why something cannot run on this host."""

    cause: str
    fix: str | None = None  # a shell command that fixes it


class Rootfs(NamedTuple):
    """All the files that a cell sees, mounted in the supervisor's private mount namespace."""

    root: Path  # has empty /proc, /dev and /sys; what is read-only is so on the host's side
    cwd: str  # the workspace, as the cell names it
    env: Mapping[str, str]  # PATH, HOME, the CA variables and the like
    workspace: Path  # the same directory as `cwd`, as the supervisor names it
    host_uid: int  # who the cell's user must be on the host to own its files, as the supervisor counts
    host_gid: int


class FileHelper(NamedTuple):
    """What a runtime with a kernel of its own needs to write the host's edits inside the cell."""

    requests: Path
    answer: Path
    directories: tuple[Path, ...]  # whose changes all pass through that kernel, so that it may cache them


class Launch(NamedTuple):
    id: str
    spec: CellSpec
    rootfs: Rootfs
    network: int  # a descriptor of the cell's network namespace
    directory: Path  # private scratch space, removed with the run
    streams: tuple[int, int, int]  # stdin, stdout and stderr
    terminal: bool  # one or more is a pseudo-terminal of the cell's own, to be its controlling one
    confine: Callable[[], None]  # puts the calling process under the cell's resource limits
    file_helper: FileHelper | None = None


class Running(Protocol):
    @property
    def exited(self) -> int:
        """A descriptor that becomes readable when the command has ended."""

    def signal(self, number: int) -> None:
        """Send a signal to the command."""

    def kill(self) -> None:
        """End every process of the cell."""

    def wait(self) -> int:
        """Wait until nothing of the cell runs, and return the command's status (128 + N for signal N).

        Raises CannotStart.
        """

    def outputs(self) -> Path:
        """Return the cell's workspace after `wait`. Its content is untrusted."""


class Report(NamedTuple):
    """What a microVM reports about its run, which the host cannot observe itself."""

    started: bool = True
    error: str | None = None
    limit: str | None = None  # the limit that was reached, as the guest reports it
    refused: tuple[tuple[str, str], ...] = ()  # each change to the workspace that was not made, and why


@runtime_checkable
class Booting(Protocol):
    """A running cell whose command starts only after a boot. The boot has its own timeout."""

    booted: int  # a descriptor that becomes readable when the boot is over, well or not

    def report(self) -> Report:
        """Return the guest's report. Call this after `wait`."""


class Backend(Protocol):
    name: str
    raises_sigpipe: bool  # a write to a standard stream whose reader has left raises it in the cell
    own_processes: int | None  # its share of a host limit on processes; None if it enforces that limit itself

    @property
    def remark(self) -> str | None:
        """A feature that cells lack with this back end on this host, if any."""

    def unavailable(self) -> Unavailable | None:
        """Return why this back end cannot run here, or None. Every run calls this, so it must be cheap."""

    def start(self, launch: Launch) -> Running:
        """Start the cell, which must die with the calling process however that ends. Raises CannotStart."""
