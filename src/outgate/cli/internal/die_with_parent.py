"""Runs the command line in a process that dies with its parent. The first argument is the parent's PID."""

import os
import sys

from outgate.base.linux import die_with_parent
from outgate.cli.main import main

if __name__ == "__main__":
    parent = int(sys.argv.pop(1))
    if sys.platform == "linux":
        die_with_parent()
    if os.getppid() != parent:
        sys.exit("outgate: the caller has gone.")
    main()
