"""Starts one of Outgate's own modules as a child process."""

import os
import socket
import subprocess
import sys
from typing import IO, Any

_OWN_DESCRIPTORS = "/proc/self/fd/"


def start_module(module: str, link: socket.socket, stdout: IO[Any] | int | None) -> subprocess.Popen[bytes]:
    """Run `module` with `link` as its standard input, out of reach of the terminal's signals."""
    options: dict[str, Any] = {}
    kept = {path.removeprefix(_OWN_DESCRIPTORS) for path in sys.path if path.startswith(_OWN_DESCRIPTORS)}
    if kept:  # under sudo our code may lie in a home that is closed to us but for these descriptors
        options = {
            "env": os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, sys.path))},
            "pass_fds": [int(path.partition("/")[0]) for path in kept],
        }
    # Without -P the working directory, which may be a cell's workspace, would supply modules.
    return subprocess.Popen(
        ["/proc/self/exe" if kept else sys.executable, "-P", "-m", module],
        stdin=link.fileno(),
        stdout=stdout,
        start_new_session=True,
        **options,
    )
