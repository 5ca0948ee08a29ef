"""Notices that gVisor's kernel has refused a fork, which the host's cgroups never see.

runsc traces the calls that make a process or a thread, and logs them into a pipe. A call that ends in EAGAIN
has met the limit. The log is only searched: none of it is kept or shown.
"""

import mmap
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, runtime_checkable

from outgate.runtime.backends.reaper import STAGE

_TRACE = STAGE / "forks"
_CALLS = "clone,fork,vfork" if os.uname().machine == "x86_64" else "clone"
_REFUSED = re.compile(rb" X (?:clone|v?fork)\([^\n]*\) = [^\n]* errno=11 ")
_LONGEST_LINE = 4096
_END = b"\0\n"


@runtime_checkable
class CountsProcesses(Protocol):
    """A running cell whose runtime enforces the process limit itself."""

    def refused_a_fork(self) -> bool: ...


class ForkTrace:
    """Watches runsc's trace for a refused fork.

    The supervisor and the reaper share the answer in one byte.
    """

    def __init__(self) -> None:
        self._seen = mmap.mmap(-1, 1)
        self._ended = threading.Event()

    def refused(self) -> bool:
        return bool(self._seen[0])

    @contextmanager
    def traced(self) -> Iterator[tuple[str, ...]]:
        """Yield the runsc flags that turn tracing on.

        The reaper holds this context for as long as runsc runs.
        """
        os.mkfifo(_TRACE, 0o600)
        pipe = os.open(_TRACE, os.O_RDWR)
        threading.Thread(target=self._read, args=(pipe,), daemon=True).start()
        yield "--strace", f"--strace-syscalls={_CALLS}", f"--debug-log={_TRACE}"
        os.write(pipe, b"\n" + _END)
        self._ended.wait()

    def _read(self, pipe: int) -> None:
        """Read the trace to its end, because a full pipe would block the cell."""
        with open(pipe, "rb") as trace:
            while line := trace.readline(_LONGEST_LINE):
                if line == _END:
                    self._ended.set()
                elif _REFUSED.search(line):
                    self._seen[0] = 1
