"""Replaces a system program, in the seal's mount namespace only. Outgate does not look for them on PATH."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.lab.world import find_program

BROKEN = "echo broken >&2; exit 1"


@contextlib.contextmanager
def stand_in(program, script):
    """Replace `program` with a shell script, in which $real is the original. None makes it unrunnable."""
    target, directory = os.path.realpath(find_program(program)), Path(tempfile.mkdtemp())
    directory.chmod(0o755)
    cover = directory / "cover"
    cover.write_text(f"#!/bin/sh\nreal={shutil.copy(target, directory)}\n{script}\n")
    cover.chmod(0o755 if script else 0o644)
    subprocess.run([find_program("mount"), "--no-mtab", "--bind", cover, target], check=True)
    try:
        yield
    finally:
        subprocess.run([find_program("umount"), "--no-mtab", "--lazy", target], check=True)
