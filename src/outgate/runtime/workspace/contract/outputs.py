"""Copying declared outputs from a finished cell to the real workspace.

- The source is hostile: no link is followed, and only regular files with one name are read.
- If any output is refused, none is copied. One that is missing is reported and holds nothing back.
- Files are written under a temporary name and renamed when all are there. They are never executable.
"""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from outgate.runtime.files.safe_paths import DIRECTORY, FILE, directory_beneath, opened
from outgate.runtime.run_dir import RunDirectory
from outgate.runtime.spec import Copies, Files
from outgate.runtime.workspace.git.repositories import is_git_directory
from outgate.runtime.workspace.protection.survey import SETTINGS, Protection

MISSING = "it was not written"
HELD_BACK = "another output was refused"
TOO_LARGE = "the outputs are larger than output_bytes"
MAX_ENTRIES = 10_000

_MAX_DEPTH = 64
_MAX_HOLES = 64 << 20
_SCRATCH = ".outgate-outputs-"
_TRUSTED_NAMES = SETTINGS | {".git"}


class Copied(NamedTuple):
    path: str
    size: int
    sha256: str


class Rejected(NamedTuple):
    path: str  # printable ASCII if the cell's name for it was not printable
    why: str


class Collected(NamedTuple):
    copied: tuple[Copied, ...] = ()
    rejected: tuple[Rejected, ...] = ()


class _Refused(Exception):
    """An output was refused. The message says why."""


def collect(
    source: Path, files: Files, output_bytes: int | None, run: RunDirectory | None = None
) -> Collected:
    """Copy the declared outputs. With `run`, the next run removes what a kill in the middle leaves."""
    copies = files.copies or Copies()
    if files.workspace is None or not (copies.outputs or copies.output_directories):
        return Collected()
    with ExitStack() as undo:
        try:
            return _Collection(source, files.workspace, files, output_bytes, run, undo).run(copies)
        except OSError as error:
            declared = copies.outputs + copies.output_directories
            return Collected(rejected=tuple(Rejected(str(path), _why(error)) for path in declared))


def remove_scratch(data: str) -> None:
    if Path(data).name.startswith(_SCRATCH):
        shutil.rmtree(data)


class _Collection:
    def __init__(
        self,
        source: Path,
        workspace: Path,
        files: Files,
        bytes_left: int | None,
        run: RunDirectory | None,
        undo: ExitStack,
    ) -> None:
        self._source = undo.enter_context(opened(source, DIRECTORY))
        self._target = undo.enter_context(opened(workspace, DIRECTORY))
        self._workspace = workspace
        self._closed = _closed_paths(workspace, files)
        self._bytes_left = bytes_left
        self._run = run
        self._undo = undo
        self._holes = 0
        self._entries = 0
        self._scratches: dict[int, int] = {}  # by mount, since a rename cannot cross one
        self._written: list[tuple[Copied, int, str]] = []
        self._rejected: dict[str, str] = {}

    def run(self, copies: Copies) -> Collected:
        paths = list(copies.outputs)
        for directory in copies.output_directories:
            try:
                with directory_beneath(self._source, directory) as descriptor:
                    paths += self._walk(descriptor, directory, copies)
            except (OSError, _Refused) as error:
                self._reject(directory, error)
        for path in dict.fromkeys(paths):
            try:
                self._write(path)
            except (OSError, _Refused) as error:
                self._reject(path, error)
        copied = []
        for output, scratch, name in self._written:
            try:
                if any(why != MISSING for why in self._rejected.values()):
                    raise _Refused(HELD_BACK)
                path = PurePosixPath(output.path)
                with directory_beneath(self._target, path.parent, create=True) as parent:
                    os.rename(name, path.name, src_dir_fd=scratch, dst_dir_fd=parent)
                copied.append(output)
            except (OSError, _Refused) as error:
                self._reject(PurePosixPath(output.path), error)
        return Collected(tuple(copied), tuple(Rejected(*entry) for entry in self._rejected.items()))

    def _reject(self, path: PurePosixPath, error: Exception) -> None:
        self._rejected[str(path) if str(path).isprintable() else ascii(str(path))[1:-1]] = _why(error)

    def _walk(self, directory: int, path: PurePosixPath, copies: Copies) -> Iterator[PurePosixPath]:
        names = sorted(os.listdir(directory))
        self._entries += len(names)
        if self._entries > MAX_ENTRIES or len(path.parts) > _MAX_DEPTH:
            raise _Refused(f"it holds more than {MAX_ENTRIES:,} entries or {_MAX_DEPTH} levels")
        if is_git_directory(names):  # git would obey its config as soon as someone looks inside
            raise _Refused("it holds a git repository")
        for name in names:
            if path / name in copies.inputs:
                continue
            if stat.S_ISDIR(os.lstat(name, dir_fd=directory).st_mode):
                with opened(name, DIRECTORY, directory) as below:
                    yield from self._walk(below, path / name, copies)
            else:
                yield path / name

    def _write(self, path: PurePosixPath) -> None:
        with directory_beneath(self._source, path.parent) as parent:
            _check_kind(os.lstat(path.name, dir_fd=parent))  # before the open, which a device would act on
            with opened(path.name, FILE, parent) as source:
                found = os.fstat(source)
                _check_kind(found)
                self._check_name(path)
                self._charge(found)
                scratch, name = self._scratch_for(path), str(len(self._written))
                with opened(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, scratch) as target:
                    digest = _copy(source, target, found.st_size)
        self._written.append((Copied(str(path), found.st_size, digest), scratch, name))

    def _check_name(self, path: PurePosixPath) -> None:
        if not str(path).isprintable():  # an escape sequence would act in the terminal that lists it
            raise _Refused("its name has a control or invisible character")
        target = Path(str(self._workspace / path).casefold())  # the host's disk may ignore letter case
        trusted = _TRUSTED_NAMES.intersection(str(path).casefold().split("/"))
        if trusted or any(target.is_relative_to(closed) for closed in self._closed):
            raise _Refused("it would change a protected path")

    def _charge(self, found: os.stat_result) -> None:
        """Count a file against the limit at its full length, since a sparse file's holes take space in a
        copy.
        """
        if self._bytes_left is not None:
            if found.st_size > self._bytes_left:
                raise _Refused(TOO_LARGE)
            self._bytes_left -= found.st_size
        self._holes += (holes := max(0, found.st_size - found.st_blocks * 512))
        if holes and self._holes > _MAX_HOLES:
            raise _Refused(f"it is sparse, and the outputs have more than {_MAX_HOLES >> 20} MiB of holes")

    def _scratch_for(self, path: PurePosixPath) -> int:
        """Return a private directory from which a file can be renamed to `path`."""
        for existing in path.parents:
            try:
                with directory_beneath(self._target, existing) as directory:
                    if not os.access(".", os.W_OK, dir_fd=directory):
                        raise _Refused("its directory in the workspace cannot be written")
                    if existing == path.parent and _is_special(path.name, directory):
                        raise _Refused("the workspace has a link or a directory of that name")
                    return self._scratch_in(directory, existing)
            except FileNotFoundError:
                continue
            except NotADirectoryError:
                raise _Refused("its way into the workspace leads through a link or a file") from None
        raise _Refused("the workspace is gone")

    def _scratch_in(self, directory: int, path: PurePosixPath) -> int:
        mount = int(Path(f"/proc/self/fdinfo/{directory}").read_text().partition("mnt_id:")[2].split()[0])
        if mount not in self._scratches:
            name = _SCRATCH + os.urandom(8).hex()
            if self._run is not None:
                self._run.on_sweep("outputs", str(self._workspace / path / name))
            parent = self._undo.enter_context(opened(".", DIRECTORY, directory))
            os.mkdir(name, 0o700, dir_fd=parent)
            self._undo.callback(shutil.rmtree, name, ignore_errors=True, dir_fd=parent)
            self._scratches[mount] = self._undo.enter_context(opened(name, DIRECTORY, parent))
        return self._scratches[mount]


def _closed_paths(workspace: Path, files: Files) -> list[Path]:
    """Return the paths that a shared workspace would protect, such as the hooks that git's config names."""
    closed = [*files.protected, *files.hidden, *files.read_only]
    protection = Protection(workspace, files.hidden, lambda missing, _: closed.append(missing))
    protection.survey(files.protected)
    return [Path(str(path).casefold()) for path in (*closed, *protection.frozen)]


def _check_kind(found: os.stat_result) -> None:
    if stat.S_ISLNK(found.st_mode):
        raise _Refused("it is a symbolic link")
    if not stat.S_ISREG(found.st_mode):
        raise _Refused("it is not a regular file")
    if found.st_nlink != 1:  # a hard link could exfiltrate an undeclared file
        raise _Refused("it is a hard link")


def _is_special(name: str, directory: int) -> bool:
    try:
        return not stat.S_ISREG(os.lstat(name, dir_fd=directory).st_mode)
    except FileNotFoundError:
        return False


def _copy(source: int, target: int, size: int) -> str:
    digest = hashlib.sha256()
    with open(target, "wb", closefd=False) as file:
        while size and (block := os.read(source, min(size, 1 << 20))):
            digest.update(block)
            size -= file.write(block)
    if size or os.read(source, 1):
        raise _Refused("it changed while it was copied")
    return digest.hexdigest()


def _why(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return MISSING
    if isinstance(error, NotADirectoryError):
        return "its path leads through a link or a file"
    return f"it could not be copied ({error.strerror})" if isinstance(error, OSError) else str(error)
