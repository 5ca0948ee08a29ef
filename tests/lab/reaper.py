"""A process that outlives a sealed process, however that ends, and cleans up after it.

It ends the processes that are still in the seal's mount namespace, which are the sealed process's own
descendants, and removes the scratch directory. The namespaces end with their last process.
"""

import contextlib
import os
import select
import shutil
import signal
import sys
import time

_ROUNDS = 100


def post(outside, scratch):
    """Start the reaper of this process. `outside` names the mount namespace that it has just left."""
    from outgate.base.linux import pidfd_open  # the reaper itself runs without site-packages

    watched = pidfd_open(os.getpid())
    os.set_inheritable(watched, True)
    # The reaper does not get our standard streams, or whoever reads them would wait for it too.
    streams = [(os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0) for number in range(3)]
    argv = [sys.executable, "-I", "-S", __file__, str(watched), outside, scratch]
    os.posix_spawn(sys.executable, argv, os.environ, file_actions=streams, setpgroup=0)
    os.close(watched)


def members(namespace):
    """The ids of the other live processes in a mount namespace."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if pid != os.getpid() and os.readlink(f"/proc/{pid}/ns/mnt") == namespace:
                found.append(pid)
    return found


def _watch(watched, outside, scratch):
    namespace = os.readlink("/proc/self/ns/mnt")
    if namespace == outside:
        sys.exit("The reaper runs only inside a seal.")
    select.select([int(watched)], [], [])
    for _ in range(_ROUNDS):
        if not (left := members(namespace)):
            break
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _watch(*sys.argv[1:])
