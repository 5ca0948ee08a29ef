"""Assembles the command's root: the read-only rootfs over the image, with a scratch disk for writes."""

from __future__ import annotations

import os
import stat

from . import system
from .system import NO_DEVICES, NO_SUID, READ_ONLY

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .plan import Files

ROOT = "/cell"
BEFORE, AFTER, WRITTEN = "/rootfs", "/merged", "/scratch/written"  # the layers of the overlay, and its result

_IMAGE, _SCRATCH, _WORK = "/image", "/scratch", "/scratch/work"
_PLAIN = NO_SUID | NO_DEVICES
_DEVICES = {
    "null": (1, 3),
    "zero": (1, 5),
    "full": (1, 7),
    "random": (1, 8),
    "urandom": (1, 9),
    "tty": (5, 0),
}
_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_LAST_BLOCKS = 4


def assemble(files: Files) -> None:
    _mount_disks(files)
    os.mkdir(WRITTEN)
    os.mkdir(_WORK)
    layers = f"lowerdir={BEFORE},upperdir={WRITTEN},workdir={_WORK},redirect_dir=on,metacopy=off,volatile"
    system.mount("overlay", "rootfs", AFTER, _PLAIN, layers)
    if files["root_type"]:
        system.mount("overlay", "root", ROOT, READ_ONLY | _PLAIN, f"lowerdir={BEFORE}:{_IMAGE}")
    else:
        os.mkdir(ROOT)
        system.bind(BEFORE, ROOT)
    for path, writable in files["mounts"]:
        system.bind((AFTER if writable else BEFORE) + path, ROOT + path)
    for path in files["pins"]:  # the kernel moves no mount point, through whichever mount it is named
        system.bind(AFTER + path, AFTER + path)
    system.mount("proc", "proc", f"{ROOT}/proc", _PLAIN)
    _add_devices(f"{ROOT}/dev", files["shm_bytes"])


def is_full() -> bool:
    space = os.statvfs(_SCRATCH)
    return space.f_bavail < _LAST_BLOCKS or not space.f_favail


def _mount_disks(files: Files) -> None:
    for name in os.listdir("/sys/block"):
        if not name.startswith("vd"):
            continue
        if not int(system.read(f"/sys/block/{name}/ro")):
            system.mount("ext4", f"/dev/{name}", _SCRATCH, _PLAIN, "noinit_itable,nobarrier")
        elif 512 * int(system.read(f"/sys/block/{name}/size")) == files["rootfs_bytes"]:
            system.mount("squashfs", f"/dev/{name}", BEFORE, READ_ONLY | _PLAIN)
        elif files["root_type"]:
            system.mount(files["root_type"], f"/dev/{name}", _IMAGE, READ_ONLY | _PLAIN)


def _add_devices(directory: str, shm_bytes: int) -> None:
    system.mount("tmpfs", "dev", directory, NO_SUID, "mode=755")
    for name, numbers in _DEVICES.items():
        os.mknod(f"{directory}/{name}", stat.S_IFCHR | 0o666, os.makedev(*numbers))
    for name, target in _LINKS.items():
        os.symlink(target, f"{directory}/{name}")
    system.mount("tmpfs", "shm", f"{directory}/shm", _PLAIN, f"mode=1777,size={shm_bytes}")
    system.mount("devpts", "devpts", "/dev/pts", NO_SUID, "ptmxmode=666,mode=620")
    os.mkdir(f"{directory}/pts")
    system.bind("/dev/pts", f"{directory}/pts")
