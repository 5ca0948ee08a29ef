"""The command line, in a process that dies with its parent, whose id is the first argument."""

import ctypes
import os
import signal
import sys

from outgate.cli.main import main

_PR_SET_PDEATHSIG = 1

if __name__ == "__main__":
    parent = int(sys.argv.pop(1))
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:
        sys.exit("outgate: the caller has gone.")
    main()
