"""Publishes an image atomically: a reader, even after a crash, finds either the old image or the new."""

import ctypes
import errno
import json
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.base.linux import LIBC
from outgate.runtime.vm.image.cache import flush, locked
from outgate.runtime.vm.image.directory import FILES, MANIFEST, MAX_MANIFEST

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def check_replaceable(out: Path) -> None:
    names = set(os.listdir(out)) if out.exists() else set()
    if names and not (MANIFEST in names and names <= {MANIFEST, *FILES.values()}):
        raise OutgateError(f"{out} holds other files than an image; give --out a new or empty directory.")
    if os.path.ismount(out) or out == Path.cwd():
        raise OutgateError(f"{out} is in use and cannot be replaced; give --out a directory inside it.")


def publish(
    out: Path,
    manifest: Mapping[str, object],
    files: Mapping[str, Sequence[Path]],
    on_wait: Callable[[], None],
) -> bool:
    """Write the image, each file as its pieces joined. Return False if `out` was already this image."""
    text = json.dumps(manifest, indent=2) + "\n"
    if len(text) > MAX_MANIFEST:  # or an image that works would give way to one that cannot be opened
        raise OutgateError("The OCI image's Env is larger than 1 MiB; give --from another image.")
    staged = out.with_name(f".{out.name}.partial")
    with locked(out.parent, on_wait):  # against a build with another state directory
        check_replaceable(out)
        shutil.rmtree(staged, ignore_errors=True)
        if _holds(out, text, files):
            return False
        staged.mkdir()
        try:
            for name, pieces in files.items():
                with (staged / name).open("wb") as target:
                    for piece in pieces:
                        with piece.open("rb") as source:
                            shutil.copyfileobj(source, target, 1 << 20)
            (staged / MANIFEST).write_text(text)
            for path in staged.iterdir():
                path.chmod(0o644)  # the launcher runs as another user; the directory's mode keeps others out
            flush(staged)
            _exchange(staged, out)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    return True


def _holds(out: Path, text: str, files: Mapping[str, Sequence[Path]]) -> bool:
    with suppress(OSError):
        written = (out / MANIFEST).stat().st_mtime_ns
        return (out / MANIFEST).read_bytes() == text.encode() and all(
            facts.st_size == sum(map(os.path.getsize, pieces)) and facts.st_mtime_ns <= written
            for name, pieces in files.items()
            for facts in [(out / name).stat()]
        )
    return False


def _exchange(staged: Path, out: Path) -> None:
    if out.exists():
        shutil.copymode(out, staged)
        if LIBC.renameat2(_AT_FDCWD, bytes(staged), _AT_FDCWD, bytes(out), _RENAME_EXCHANGE) == 0:
            return
        if (code := ctypes.get_errno()) not in (errno.EINVAL, errno.ENOSYS, errno.EXDEV):
            raise OSError(code, os.strerror(code), str(out))
        shutil.rmtree(out)  # This file system cannot swap directories, so for a moment there is no image.
    staged.rename(out)
