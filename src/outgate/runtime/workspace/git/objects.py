"""Checks that the objects which a cell adds to a repository are what their names say.

Git does not check that when it reads one. So a forged object or pack index would change what the host's next
checkout of the user's own commit writes, and no diff would show it.
"""

import hashlib
import re
import shutil
import subprocess
import tempfile
import zlib
from pathlib import Path

from outgate.runtime.workspace.change import Change
from outgate.runtime.workspace.git.history import system_git

LOOSE = re.compile(r"objects/[0-9a-f]{2}/[0-9a-f]{38}(?:[0-9a-f]{24})?")
PACKED = re.compile(r"objects/pack/[^/]*\.(?:pack|idx)")
# These say where an object is, or what a commit holds. Git works without them.
CACHES = re.compile(r"objects/(?:pack/multi-pack-index|info/commit-graph).*")

_CHUNK = 16 << 10  # inflates to at most about 16 MiB


def is_genuine_object(loose: Change) -> bool:
    name = "".join(loose.path.split("/")[-2:])
    digest, inflater = hashlib.new(_algorithm(name)), zlib.decompressobj()
    try:
        with loose.open() as file:
            while not inflater.eof and (chunk := file.read(_CHUNK)):
                digest.update(inflater.decompress(chunk))
    except zlib.error:
        return False
    return digest.hexdigest() == name


def is_genuine_pack(pack: Change, index: Change) -> bool:
    """Whether `index` is the one that git makes for `pack`. Git runs with no repository or config."""
    algorithm = _algorithm(Path(pack.path).stem.rpartition("-")[2])
    with tempfile.TemporaryDirectory(prefix="outgate-pack-") as scratch:
        for name, change in (("a.pack", pack), ("a.idx", index)):
            with change.open() as source, open(f"{scratch}/{name}", "wb") as target:
                shutil.copyfileobj(source, target)
        done = subprocess.run(
            [system_git(), "index-pack", f"--object-format={algorithm}", "--verify", "a.pack"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            cwd=scratch,
            env={"GIT_DIR": f"{scratch}/none", "GIT_CONFIG_NOSYSTEM": "1"},
            start_new_session=True,
            check=False,
        )
    return done.returncode == 0


def _algorithm(name: str) -> str:
    return "sha256" if len(name) == 64 else "sha1"
