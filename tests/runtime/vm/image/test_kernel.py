import bz2
import gzip
import lzma

import pytest

from outgate.base.errors import OutgateError
from outgate.runtime.vm.image.kernel import choose_modules, unpack_kernel, zstd
from tests.runtime.vm.image.mirror import bz_image, elf, run, write_modules


def lz4(content):
    return run("lz4", "-l", input=content)


@pytest.mark.needs("lz4")
@pytest.mark.parametrize("pack", [None, gzip.compress, lzma.compress, bz2.compress, zstd.compress, lz4])
def test_a_kernel_becomes_elf_unless_it_is_cut_short(tmp_path, pack):
    content = bz_image(elf("6.1.0"), pack) if pack else elf("6.1.0")
    (tmp_path / "given").write_bytes(content)
    assert unpack_kernel(tmp_path / "given", tmp_path / "elf") == "6.1.0"
    assert (tmp_path / "elf").read_bytes() == elf("6.1.0")
    (tmp_path / "given").write_bytes(content[:-40])
    with pytest.raises(OutgateError, match="kernel"):
        unpack_kernel(tmp_path / "given", tmp_path / "elf")


def test_modules_follow_those_they_need_and_are_unpacked(tmp_path):
    plain = write_modules(tmp_path, "6.1.0") / "kernel/overlay.ko"
    content = plain.read_bytes()
    plain.rename(plain.with_suffix(".ko.xz")).write_bytes(lzma.compress(content))
    chosen = choose_modules(tmp_path, "6.1.0", "ext4")
    order = "virtio virtio_mmio virtio_blk net_failover virtio_net overlay squashfs virtio_rng"
    assert list(chosen) == order.split()
    assert chosen["overlay"] == content


@pytest.mark.parametrize(
    ("release", "root_type", "words"),
    [("6.2.0", "ext4", "not a module for Linux 6.2.0"), ("6.1.0", "erofs", "erofs, which is missing")],
)
def test_modules_that_cannot_boot_are_refused(tmp_path, release, root_type, words):
    with pytest.raises(OutgateError, match=words):
        choose_modules(write_modules(tmp_path, "6.1.0"), release, root_type)
