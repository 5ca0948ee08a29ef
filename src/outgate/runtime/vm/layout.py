"""Reads from the host's mounts which parts of the rootfs are writable and which are pinned."""

import os
from pathlib import Path, PurePosixPath

from outgate.runtime.backend import Launch, Rootfs
from outgate.runtime.files.mount_table import read_mounts
from outgate.runtime.files.mounts import opened


class Layout:
    """The mounts of a rootfs. Paths are as the cell sees them."""

    def __init__(self, rootfs: Rootfs) -> None:
        self.mounts: dict[str, bool] = {}  # from the top down, and whether each is writable
        self.pins: list[str] = []
        inside = {each.path for each in read_mounts() if rootfs.root in each.path.parents}
        for place in sorted(inside):
            path, writable = f"/{place.relative_to(rootfs.root)}", _is_writable(place)
            if writable is None:
                continue
            if writable != self.is_writable(path) or path == rootfs.cwd:
                self.mounts[path] = writable
            elif writable:
                self.pins.append(path)

    def is_writable(self, path: str) -> bool | None:
        """Whether `path` is writable, or None if it is outside every mount."""
        nearest = map(str, (path, *PurePosixPath(path).parents))
        return next((self.mounts[each] for each in nearest if each in self.mounts), None)


def top_of_changes(launch: Launch) -> str:
    """Return the directory to which the paths of a guest's changes are relative. It is empty for the root."""
    return "" if launch.spec.files.read_write else launch.rootfs.cwd


def _is_writable(place: Path) -> bool | None:
    try:
        with opened(place) as descriptor:
            return not os.fstatvfs(descriptor).f_flag & os.ST_RDONLY
    except OSError:  # covered by a later mount
        return None
