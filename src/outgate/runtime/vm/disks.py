"""Makes the guest's disks. The host writes each once, before the guest runs, and never reads one."""

import os
import subprocess
from pathlib import Path

from outgate.runtime.backends import requirements
from outgate.runtime.spec import CannotStart, CellSpec, User
from outgate.runtime.vm import sizes

_UNCOMPRESSED = ("-noI", "-noD", "-noF", "-noX", "-no-fragments", "-no-duplicates", "-no-xattrs")
_ROOT_DIRECTORY = ("-root-mode", "755", "-root-uid", "0", "-root-gid", "0")
_QUIETLY = ("-noappend", "-quiet", "-no-progress", "-processors", "1", "-mem", "64M")
_FEATURES = (
    "none,extent,filetype,dir_index,ext_attr,flex_bg,huge_file,large_file,dir_nlink,extra_isize,uninit_bg"
)


def start_rootfs_disk(path: Path, archive: int, user: User) -> subprocess.Popen[bytes]:
    """Start building the read-only rootfs disk from the tar stream on `archive`."""
    os.chown(path, *user)
    may_drop_groups = Path("/proc/self/setgroups").read_text().strip() == "allow"
    return subprocess.Popen(
        [requirements.path("mksquashfs"), "-", path, "-tar", *_UNCOMPRESSED, *_ROOT_DIRECTORY, *_QUIETLY],
        env={},
        stdin=archive,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        user=user.uid,
        group=user.gid,
        extra_groups=[] if may_drop_groups else None,
    )


def make_scratch_disk(path: Path, spec: CellSpec, user: User) -> None:
    """Create the scratch disk. Its size limits what the guest can write."""
    with path.open("xb") as file:
        file.truncate(sizes.scratch_disk_bytes(spec))
    os.chown(path, *user)
    shape = ("-b", "4096", "-I", "256", "-m", "0", "-N", str(sizes.scratch_files(spec)))
    lazily = ("-O", f"{_FEATURES},sparse_super2", "-E", "lazy_itable_init=1,nodiscard,num_backup_sb=0")
    done = subprocess.run(
        [requirements.path("mke2fs"), "-qF", *shape, *lazily, path],
        env={},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    if done.returncode:
        cause = " ".join(done.stderr.split())
        raise CannotStart(f"mke2fs could not make the guest's scratch disk ({cause}); see `outgate doctor`.")
