"""Runs `serve` for the demo and the doctor. It ignores the system config, and so may dial no real host.

The first argument lists the ports of 127.0.0.1 that it may dial. No flag or variable of `outgate` leads here.
"""

import sys

from outgate.cli.main import main

if __name__ == "__main__":
    ports = frozenset(int(port) for port in sys.argv[1].split(",") if port)
    sys.argv[1] = "serve"
    main(confined_to=ports)
