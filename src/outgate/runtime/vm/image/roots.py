"""Read-only root images. They are written and recognised as plain files: the host mounts nothing."""

import os
import shutil
from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.runtime.vm.image.programs import PATH, call

_MAGIC = {"squashfs": (0, b"hsqs"), "erofs": (1024, b"\xe2\xe1\xf5\xe0"), "ext4": (1080, b"\x53\xef")}
# lz4 and small blocks, since an emulated guest pays dearly for each byte that it unpacks.
_OPTIONS = ("-comp", "lz4", "-b", "64K", "-noappend", "-no-xattrs", "-exit-on-error", "-no-progress")
_TOP = ("-root-mode", "755", "-root-uid", "0", "-root-gid", "0")
_FAILURE = (
    "mksquashfs could not pack the root ({}); check that every file is readable and that there is room."
)


def file_system_of(image: Path) -> str:
    with image.open("rb") as file:
        head = file.read(2048)
    for name, (offset, magic) in _MAGIC.items():
        if head.startswith(magic, offset):
            return name
    raise OutgateError(
        f"{image} is not a squashfs, erofs or ext4 file system; "
        "give --root one without a partition table, or a folder."
    )


def pack_directory(directory: Path, image: Path) -> None:
    """Root keeps the files' owners. What an ordinary user packs becomes root's."""
    owners = ("-all-root",) if os.geteuid() else ()
    call(*_mksquashfs(), directory, image, *_OPTIONS, *_TOP, *owners, "-one-file-system", failure=_FAILURE)


def pack_archive(archive: Path, image: Path) -> None:
    with archive.open("rb") as source:
        call(*_mksquashfs(), "-", image, "-tar", *_OPTIONS, *_TOP, failure=_FAILURE, stdin=source)


def _mksquashfs() -> tuple[str, ...]:
    """As root, or as if: it gives an archive's top folder to its own user, whatever it is told.

    In a user namespace it also reads the files that an image closes even to their owner.
    """
    if os.geteuid() and can_unshare():
        return ("unshare", "--map-root-user", "mksquashfs")
    if os.geteuid() and shutil.which("fakeroot", path=PATH):
        return ("fakeroot", "mksquashfs")
    return ("mksquashfs",)


def can_unshare() -> bool:
    try:
        call("unshare", "--map-root-user", "true", failure="{}")
    except OutgateError:
        return False
    return True
