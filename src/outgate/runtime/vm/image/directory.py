"""An image directory: a kernel, an initrd, a root file system, and the `image.json` that names them."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from outgate.base.state_dir import StateDir
from outgate.runtime.spec import CannotStart

VERSION = 1
MANIFEST = "image.json"
FILES = {"kernel": "vmlinux", "initrd": "initrd", "root": "root.img"}
FILE_SYSTEMS = ("squashfs", "ext4", "erofs")
MAX_MANIFEST = 1 << 20


class VmImage(NamedTuple):
    kernel: Path  # uncompressed ELF
    initrd: Path  # an uncompressed cpio archive without an init; another may be appended as it is
    root: Path
    env: Mapping[str, str]
    root_type: str
    kernel_release: str
    arch: str


def default_image(state: StateDir) -> Path:
    return state.path / "vm-image"


def open_image(path: Path) -> VmImage:
    fix = f"make one with `outgate image build --out {path}`"
    try:
        with open(os.open(path / MANIFEST, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            manifest = json.loads(file.read(MAX_MANIFEST))
        if manifest["version"] != VERSION:
            raise CannotStart(f"The microVM image in {path} is for another version of Outgate; {fix}.")
        image = _described(manifest, path.resolve())
    except (FileNotFoundError, NotADirectoryError):
        raise CannotStart(f"There is no microVM image in {path}; {fix}.") from None
    except OSError as error:
        raise CannotStart(f"Cannot read {path / MANIFEST} ({error.strerror}); {fix}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CannotStart(f"{path / MANIFEST} does not describe a microVM image; {fix}.") from None
    if image.arch != os.uname().machine:
        raise CannotStart(f"The microVM image in {path} is for another kind of processor; {fix}.")
    for part in (image.kernel, image.initrd, image.root):
        if not (os.path.isfile(part) and os.access(part, os.R_OK) and part.stat().st_size):
            raise CannotStart(f"The microVM image in {path} has no readable {part.name}; {fix}.")
    return image


def _described(manifest: dict[str, Any], directory: Path) -> VmImage:
    names = [manifest[part] for part in FILES]
    env, release, arch = manifest["env"], manifest["kernel_release"], manifest["arch"]
    if not all(text.isprintable() for text in (*names, *env, *env.values(), release, arch)):
        raise ValueError
    # An image from elsewhere must not name a file of the host as the guest's disk.
    if any("/" in name or os.path.islink(directory / name) for name in names):
        raise ValueError
    if manifest["root_type"] not in FILE_SYSTEMS:
        raise ValueError
    kernel, initrd, root = (directory / name for name in names)
    return VmImage(kernel, initrd, root, env, manifest["root_type"], release, arch)
