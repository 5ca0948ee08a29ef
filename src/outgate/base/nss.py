"""An NSS store that trusts the gateway's CA, which is where Chromium on Linux looks for added roots.

`certutil` makes it, once for each CA bundle. A browser writes to its store, so each gets a copy.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from outgate.base.ca_variables import own_certificates

IN_HOME = ".pki/nssdb"
FIX = "sudo apt-get install libnss3-tools"

_FILES = ("cert9.db", "key4.db")  # not pkcs11.txt, which names libraries to load
_SECONDS = 30
# PATH is not used. It may lead into a workspace, where a cell could plant a "certutil" for the next run.
_SYSTEM_DIRECTORIES = "/usr/local/bin:/usr/bin:/bin"


def copy_store(bundle: Path, directory: Path) -> bool:
    """Copy the store's files to `directory`. Return False if no working `certutil` can make them."""
    kept = bundle.with_name("nssdb")
    if not kept.is_dir():
        with suppress(OSError, subprocess.SubprocessError):
            _make(bundle, kept)  # fails too if another run was first
    try:
        for name in _FILES:
            shutil.copyfile(kept / name, directory / name)
    except FileNotFoundError:
        return False
    return True


def _make(bundle: Path, kept: Path) -> None:
    if (certutil := shutil.which("certutil", path=_SYSTEM_DIRECTORIES)) is None:
        return
    with tempfile.TemporaryDirectory(dir=kept.parent, ignore_cleanup_errors=True) as scratch:
        os.mkdir(draft := Path(scratch, "store"))
        steps = [(["-N", "--empty-password"], b"")]
        for number, pem in enumerate(own_certificates(bundle.read_bytes()), 1):
            steps.append((["-A", "-a", "-n", f"Outgate {number}".removesuffix(" 1"), "-t", "C,,"], pem))
        for step, given in steps:
            subprocess.run(
                [certutil, *step, "-d", "sql:."],
                input=given,
                cwd=draft,
                env={},
                capture_output=True,
                check=True,
                timeout=_SECONDS,
            )
        draft.rename(kept)
