"""Starts the helper that writes a host's edits inside a gVisor sandbox.

The sandbox's kernel caches the cell's copies and keeps its own change events, so an edit must pass through
it. The helper is a static busybox shell with the cell's user and seccomp filter. It runs each numbered script
that appears in a read-only directory, and writes what the script prints to one file.
"""

from collections.abc import Mapping

from outgate.runtime.backends import relays

BUSYBOX = relays.IN_CELL
REQUESTS_IN_CELL, ANSWER_IN_CELL = "/dev/.edits", "/dev/.edited"
CACHED_ENTRIES = 1000  # that the sandbox keeps open on the host, though no process uses them

# Nothing in the sandbox can wait for the host, so it polls. Reading a silent pipe sleeps without a process.
_LOOP = f"""
trap '' HUP INT QUIT TERM; cd /; exec 3<>/proc/self/fd/0 </dev/null; n=1; idle=20
while :; do
  if [ -e {REQUESTS_IN_CELL}/$n.sh ]; then
    (. {REQUESTS_IN_CELL}/$n.sh; echo "end $n") >{ANSWER_IN_CELL}; n=$((n + 1)); idle=0
  elif [ $((idle += 1)) -lt 20 ]; then read -t 0.005 <&3
  else read -t 0.1 <&3; fi
done
"""


def prefix(env: Mapping[str, str]) -> tuple[str, ...]:
    """Return the command prefix that starts the helper. A shell changes `env`, so that is set again."""
    start = f': | {BUSYBOX} env -i {BUSYBOX} setsid {BUSYBOX} sh -c "$0" >/dev/null 2>&1 & exec "$@"'
    variables = (f"{name}={value}" for name, value in env.items())
    return BUSYBOX, "sh", "-c", start, _LOOP, BUSYBOX, "env", "-i", "--", *variables
