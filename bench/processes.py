"""Starting and stopping a server, and what its whole process tree has used."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

import psutil

from bench.model import Failed
from tests.lab.seal import is_real_root
from tests.lab.waiting import DEADLINE, wait_for

_NOBODY = 65534
_LISTEN = "0A"


def bare_environment(home):
    """Return an environment without this machine's settings, such as a ban on bytecode files."""
    return {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(home), "LC_ALL": "C.UTF-8"}


def free_ports(count):
    with contextlib.ExitStack() as held:
        sockets = [held.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [sock.getsockname()[1] for sock in sockets]


def without_root(directory):
    """A `Popen` for servers that will not stay root. It gives them the directory."""

    def start(argv, **options):
        if not is_real_root():  # the seal's user namespace has no second user to become
            return subprocess.Popen(["unshare", f"--map-user={_NOBODY}", *argv], **options)
        for path in (directory, *directory.rglob("*")):
            os.chown(path, _NOBODY, _NOBODY)
        return subprocess.Popen(argv, user=_NOBODY, group=_NOBODY, extra_groups=[], **options)

    return start


@contextlib.contextmanager
def running(argv, directory, ports, start=subprocess.Popen):
    """Yield the server's process id once it listens on the TCP ports. What it prints goes to `output`."""
    output = directory / "output"
    with output.open("ab") as file:
        environment = bare_environment(directory)
        process = start(
            argv, cwd=directory, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file
        )

    def listening():
        if process.poll() is not None:
            raise Failed(f"{argv[0]} exited with {process.returncode}:\n{output.read_text()[-2000:]}")
        # Read the process's own socket table: it may be in the world, and psutil reads only our namespace.
        table = Path(f"/proc/{process.pid}/net/tcp").read_text()
        return all(f":{port:04X} 00000000:0000 {_LISTEN} " in table for port in ports)

    try:
        wait_for(listening, f"{argv[0]} to listen")
        yield process.pid
    finally:
        process.terminate()
        try:
            process.wait(DEADLINE)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def cpu_seconds(pid):
    """User and system time of every thread and descendant, living or reaped."""
    total = 0.0
    for process in _tree(pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            # The clock that clock_getcpuclockid(3) names counts nanoseconds; /proc has only 10 ms ticks.
            total += time.clock_gettime(~process.pid << 3 | 2) + times.children_user + times.children_system
    return total


def settled_cpu_seconds(pid):
    """Return the CPU time once the tree is idle, so that closing and logging count for their own turn."""
    latest = cpu_seconds(pid)
    for _ in range(100):
        time.sleep(0.03)
        earlier, latest = latest, cpu_seconds(pid)
        if latest - earlier < 0.001:
            return latest
    raise Failed("the server stays busy with no load on it")


def resident_bytes(pid):
    """Return the tree's resident memory, which excludes kernel memory for sockets and pipes."""
    return sum(process.memory_info().rss for process in _tree(pid))


def _tree(pid):
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.NoSuchProcess:
        raise Failed("the server has exited") from None
