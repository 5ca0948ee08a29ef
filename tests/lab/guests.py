"""Simulates a compromised microVM guest: the command is root, with every capability and no filter."""

import sys

from tests.lab import cells

_MAIN = """
from outgate.runtime.vm import initrd
initrd._START = initrd._START.replace(b"\\nmain()", {in_guest!r} + b"\\nmain()")
{on_host}
from outgate.cli.main import main
main()
"""
_AS_ROOT = "\nfrom guest import command\ncommand.drop_privileges = lambda _: None\n"


def root_guests(monkeypatch, in_guest="", on_host=""):
    """Run commands as root until the test ends.

    `in_guest` runs before the init, `on_host` before `outgate`.
    """
    main = _MAIN.format(in_guest=(_AS_ROOT + in_guest).encode(), on_host=on_host)
    monkeypatch.setattr(cells, "OUTGATE", [sys.executable, "-c", main])
