"""Unpacks a kernel to the ELF file that both launchers boot, and picks the modules that a guest needs."""

import bz2
import gzip
import lzma
import re
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

from outgate.base.errors import OutgateError
from outgate.runtime.vm.image.programs import call

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

NEEDED = ("virtio_mmio", "virtio_blk", "virtio_net", "overlay", "squashfs")
WANTED = ("virtio_pci", "virtio_rng", "virtio_console", "vmw_vsock_virtio_transport")
_ELF = re.compile(rb"\x7fELF\x02\x01.{12}\x3e\x00", re.DOTALL)  # 64 bits, little-endian, x86-64
_MODULE = re.compile(r"(.+)\.ko(\.(gz|xz|zst))?")
_DAMAGE = (OSError, EOFError, ValueError, struct.error, zlib.error, lzma.LZMAError, zstd.ZstdError)


def _unlz4(packed: bytes) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        source, target = Path(scratch, "packed"), Path(scratch, "plain")
        source.write_bytes(packed)
        call("lz4", "-dq", source, target, failure="lz4 could not unpack the kernel ({}); get it again.")
        return target.read_bytes()


_UNPACKERS: dict[bytes, Callable[[bytes], bytes]] = {
    b"\x1f\x8b": gzip.decompress,
    b"\xfd7zXZ": lzma.decompress,
    b"\x5d\x00\x00": lzma.decompress,
    b"BZh": bz2.decompress,
    b"\x28\xb5\x2f\xfd": zstd.decompress,
    b"\x02\x21\x4c\x18": _unlz4,
}


def _unpacked(content: bytes) -> bytes:
    return next(
        (unpack(content) for magic, unpack in _UNPACKERS.items() if content.startswith(magic)), content
    )


def unpack_kernel(source: Path, target: Path) -> str:
    """Writes the ELF file in `source`, which is a bzImage or is ELF already. Returns its release."""
    content = source.read_bytes()
    try:
        content = _unpacked(_payload(content) if content[0x202:0x206] == b"HdrS" else content)
    except _DAMAGE:
        content = b""
    release = re.search(rb"Linux version ([0-9][!-~]{0,63}) ", content)
    if not (_ELF.match(content) and release):
        raise OutgateError(
            f"{source} is not a whole Linux kernel for x86-64; give --kernel a bzImage or an ELF vmlinux."
        )
    target.write_bytes(content)
    return release[1].decode()


def _payload(image: bytes) -> bytes:
    """Return the compressed kernel, which the x86 boot protocol's header locates."""
    offset, length = struct.unpack_from("<II", image, 0x248)
    start = ((image[0x1F1] or 4) + 1) * 512 + offset
    payload = image[start : start + length]
    return payload if payload.startswith(b"\x1f\x8b") else payload[:-4]  # the size, which gzip has by itself


def module_files(directory: Path) -> dict[str, Path]:
    found = ((_MODULE.fullmatch(path.name), path) for path in sorted(directory.rglob("*.ko*")))
    return {match[1].replace("-", "_"): path for match, path in found if match}


def choose_modules(directory: Path, release: str, root_type: str) -> dict[str, bytes]:
    """Return the modules to load by name, each after its dependencies."""
    files, chosen = module_files(directory), dict[str, bytes]()
    listings = list(directory.rglob("modules.builtin"))
    built_in = {Path(line).stem.replace("-", "_") for path in listings for line in path.read_text().split()}
    fix = f"give --modules the directory lib/modules/{release} of a kernel that has it"
    if not files and not listings:
        raise OutgateError(
            f"{directory} has no kernel modules; give --modules the directory lib/modules/{release}."
        )

    def add(name: str, dependents: tuple[str, ...] = ()) -> None:
        if name in chosen or name in built_in or name in dependents:
            return
        if name not in files:
            raise OutgateError(f"A guest needs the kernel module {name}, which is missing; {fix}.")
        try:
            content = _unpacked(files[name].read_bytes())
        except _DAMAGE:
            content = b""
        if _field(content, b"vermagic").partition(" ")[0] != release:
            raise OutgateError(f"{files[name]} is not a module for Linux {release}; {fix}.")
        for other in filter(None, _field(content, b"depends").replace("-", "_").split(",")):
            add(other, (*dependents, name))
        chosen[name] = content

    for name in (*NEEDED, root_type, *WANTED):
        # Without the list of what is built in, a missing file proves nothing.
        if name in files or (listings and name not in WANTED):
            add(name)
    return chosen


def _field(module: bytes, name: bytes) -> str:
    match = re.search(rb"\0" + name + rb"=([ -~]*)\0", module)
    return match[1].decode() if match else ""
