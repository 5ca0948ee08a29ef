"""Runs a process that saves a copy's changes from memory to the disk if the supervisor is killed.

The process only waits. It holds the run's lock and the tmpfs, and is in a session of its own, so a signal to
the supervisor's process group does not reach it. `outgate changes` reads a running cell's changes through it.
"""

import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from outgate.runtime.files.safe_paths import DIRECTORY
from outgate.runtime.workspace.copies.copy import SAVED, WorkspaceCopy


class Rescuer:
    def __init__(self, copies: Sequence[WorkspaceCopy], lock: int) -> None:
        """Start the process. The caller must have only one thread."""
        uppers = {os.open(copy.upper, DIRECTORY): copy for copy in copies}
        ended, self._alive = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            _wait_and_save(ended, uppers, lock)
        for descriptor in (ended, *uppers):
            os.close(descriptor)
        self.paths = {copy.host: f"/proc/{self._pid}/fd/{descriptor}" for descriptor, copy in uppers.items()}

    def dismiss(self) -> None:
        """End the process, once the supervisor has saved the changes itself."""
        os.kill(self._pid, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(self._pid, 0)
        os.close(self._alive)


def _wait_and_save(ended: int, uppers: dict[int, WorkspaceCopy], lock: int) -> NoReturn:
    try:
        os.setsid()
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        # Otherwise it would keep the gateway's session and the caller's pipes open.
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {ended, lock, *uppers}:
            with suppress(OSError):
                os.close(descriptor)
        os.read(ended, 1)
        for descriptor, copy in uppers.items():
            # The next run may remove the mount point, but a descriptor keeps the tmpfs.
            copy.upper = Path(f"/proc/self/fd/{descriptor}")
            if not (copy.directory / SAVED).exists():
                with suppress(OSError):
                    copy.save()
    finally:
        os._exit(0)
