"""The mount calls that the back ends share."""

import os
from pathlib import Path

from outgate.base.linux import call

_MS_NOSUID_NODEV, _MS_RBIND = 0x6, 0x5000


def mount_new(kind: str, at: str | Path, options: str = "") -> None:
    call("mount", kind.encode(), os.fsencode(at), kind.encode(), _MS_NOSUID_NODEV, options.encode())


def bind(source: str | Path, at: str | Path) -> None:
    call("mount", os.fsencode(source), os.fsencode(at), None, _MS_RBIND, None)
