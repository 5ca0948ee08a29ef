"""The workspace of a cell under a contract: copies of its inputs, and empty directories to write in.

- The real workspace is never mounted. Inputs are copied, so no socket, device or later change comes along.
- A declared input may be a link to somewhere inside the workspace. A link inside an input is copied as a
  link, and so means only what the cell can see anyway.
- All writable directories share one file system, limited in bytes and in files, with the cell's /tmp and
  home.
"""

import os
import stat
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from outgate.runtime.backend import Rootfs
from outgate.runtime.files.mount_table import read_mounts
from outgate.runtime.files.mounts import bind, mount_memory
from outgate.runtime.files.safe_paths import DIRECTORY, FILE, directory_beneath, opened
from outgate.runtime.spec import CannotStart, Copies, Files, User
from outgate.runtime.workspace.contract.outputs import Collected, collect

__all__ = ["Collected", "collect", "disk_full", "stage"]


def stage(files: Files, user_on_host: User, scratch: Path, at: Path, masked: Mapping[Path, bytes]) -> None:
    """Mount the workspace on `at`. `scratch` is the size-limited file system. The caller unmounts both.

    `masked` has the content that the cell gets in place of each credential file's.
    """
    copies = files.copies or Copies()
    fixed, free = scratch / "inputs", scratch / "writable"
    for directory in (fixed, free):
        directory.mkdir()
    mount_memory(fixed)  # apart, so that inputs take nothing from the cell's disk limit
    _fill(fixed, files, copies, masked)
    _assemble(fixed, free, copies, user_on_host, at)


def disk_full(rootfs: Rootfs) -> bool:
    """Whether a size-limited directory of the cell has run out of bytes or of files."""
    for mount in read_mounts():
        if mount.kind == "tmpfs" and any(
            mount.path.is_relative_to(top) for top in (rootfs.root, rootfs.workspace)
        ):
            try:
                space = os.statvfs(mount.path)
            except OSError:  # covered by a later mount
                continue
            spent = (space.f_blocks and not space.f_bavail) or (space.f_files and not space.f_favail)
            if spent and not space.f_flag & os.ST_RDONLY:
                return True
    return False


def _all(copies: Copies) -> list[PurePosixPath]:
    return sorted({*copies.inputs, *copies.writable}, key=lambda path: path.parts)


def _holder(path: PurePosixPath, copies: Copies) -> PurePosixPath | None:
    """Return the nearest declared path above `path`."""
    return next((above for above in path.parents if above in copies.inputs + copies.writable), None)


def _fill(fixed: Path, files: Files, copies: Copies, masked: Mapping[Path, bytes]) -> None:
    # These are made before any link is copied, so that no mount can land behind a link.
    for directory in (*copies.writable, *(path.parent for path in copies.inputs)):
        (fixed / directory).mkdir(parents=True, exist_ok=True)
    for path in copies.inputs:
        try:
            if files.workspace is None:
                raise CannotStart(f"The input {path} needs a workspace; name one with --workspace.")
            real = (files.workspace / path).resolve(strict=True)
            if not real.is_relative_to(files.workspace):
                raise CannotStart(
                    f"The input {path} leads outside the workspace; copy it into the workspace."
                )
            if any(real.is_relative_to(hidden) for hidden in files.hidden):
                raise CannotStart(f"The input {path} is hidden from cells; take it out of readonly_inputs.")
            if not (real.is_file() or real.is_dir()):
                raise CannotStart(
                    f"The input {path} is no file or directory; take it out of readonly_inputs."
                )
            inside = PurePosixPath(real.relative_to(files.workspace))
            skipped = {*files.hidden, *(real / each.relative_to(path) for each in _below(path, copies))}
            with opened(files.workspace, DIRECTORY) as top, directory_beneath(top, inside.parent) as parent:
                _copy(parent, inside.name or ".", real, fixed / path, skipped, masked)
        except (OSError, RuntimeError) as error:  # RuntimeError is a loop of links, or endless depth
            cause = error.strerror if isinstance(error, OSError) else "it has no end"
            raise CannotStart(
                f"The input {path} cannot be copied from {files.workspace} ({cause}); "
                "check --workspace and readonly_inputs."
            ) from None


def _below(path: PurePosixPath, copies: Copies) -> list[PurePosixPath]:
    return [other for other in _all(copies) if path in other.parents]


def _copy(
    parent: int, name: str, source: Path, target: Path, skipped: set[Path], masked: Mapping[Path, bytes]
) -> None:
    mode = os.lstat(name, dir_fd=parent).st_mode
    if stat.S_ISLNK(mode):
        os.symlink(os.readlink(name, dir_fd=parent), target)
    elif stat.S_ISDIR(mode):
        target.mkdir(exist_ok=True)
        with opened(name, DIRECTORY, parent) as directory:
            for entry in os.listdir(directory):
                if source / entry not in skipped:
                    _copy(directory, entry, source / entry, target / entry, skipped, masked)
    elif stat.S_ISREG(mode):
        flags, plain = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o755 if mode & 0o100 else 0o644
        with opened(name, FILE, parent) as original, opened(target, flags, mode=plain) as copy:
            if source in masked:
                target.write_bytes(masked[source])
            while source not in masked and os.sendfile(copy, original, None, 1 << 30):
                pass
            found = os.fstat(original)
            os.utime(copy, ns=(found.st_atime_ns, found.st_mtime_ns))


def _assemble(fixed: Path, free: Path, copies: Copies, user: User, at: Path) -> None:
    """Mount from the top down, wherever read-only and writable change places."""
    for path in _all(copies):
        if path in copies.writable or _holder(path, copies) in copies.writable:
            _make_like(fixed / path, free, path, user)
    for path in copies.outputs + copies.output_directories:
        _make_like(fixed, free, path if path in copies.output_directories else path.parent, user)
    top = PurePosixPath()
    if top not in copies.writable:
        bind(fixed, at)
    for path in _all(copies):
        writable = path in copies.writable
        if writable != (_holder(path, copies) in copies.writable):
            bind((free if writable else fixed) / path, at / path, writable=writable)


def _make_like(model: Path, free: Path, path: PurePosixPath, user: User) -> None:
    """Make an empty directory or file at `path`, and its parents, all owned by the cell's user."""
    (free / path).parent.mkdir(parents=True, exist_ok=True)
    if model.is_dir():
        (free / path).mkdir(exist_ok=True)
    else:
        (free / path).touch()
    for each in (path, *path.parents):
        os.chown(free / each, user.uid, user.gid)
