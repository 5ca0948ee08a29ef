"""The image that `.ci/run` built from Debian's packages. The cell tests boot it."""

import re
import subprocess

import pytest

from outgate.runtime.vm.image.directory import open_image
from outgate.runtime.vm.image.initrd import STDLIB
from tests.lab.vm_image import image_path
from tests.runtime.vm.image.mirror import run

pytestmark = pytest.mark.needs("unsquashfs", "cpio")


@pytest.fixture
def image():
    if (path := image_path()) is None:
        pytest.skip("needs a microVM image; see docs/guides/runtimes.md")
    return open_image(path)


def test_the_root_has_the_tools_and_nothing_of_the_host(image, tmp_path):
    names = set(run("unsquashfs", "-l", "-d", "", image.root, text=True).splitlines())
    assert {"/usr/bin/curl", "/usr/bin/python3", "/etc/ssl/certs/ca-certificates.crt"} <= names
    assert any(re.fullmatch(r"/usr/lib/python3[.\d]+/__pycache__/ssl\..*pyc", name) for name in names)
    host = r"/etc/(resolv.conf|hostname|machine-id|apt/(sources.list|auth.conf)(.d/.+)?)|/var/log/.*log"
    assert [name for name in names if re.fullmatch(host, name)] == []
    run("unsquashfs", "-d", tmp_path / "root", image.root, "etc", "var")
    assert subprocess.run(["grep", "-rqE", "outgate-packages|::Proxy", tmp_path / "root"]).returncode == 1


def test_the_initrd_s_python_needs_nothing_else(image, tmp_path):
    content = image.initrd.read_bytes()
    assert len(content) % 4 == 0  # or the kernel would not find the archive that a launch appends
    for archive in content.split(b"TRAILER!!!\0\0\0\0")[:-1]:
        whole = archive + b"TRAILER!!!".ljust(512, b"\0")
        run("cpio", "-id", "--nonmatching", "dev/console", input=whole, cwd=tmp_path)
    script = f"import {', '.join(STDLIB)}; subprocess.run(['/bin/sh', '-c', 'busybox cat /modules.order'])"
    order = run("unshare", "-r", "--root", tmp_path, "/usr/bin/python3", "-ISc", script, text=True).split()
    assert order.index("/modules/virtio.ko") < order.index("/modules/virtio_blk.ko")
    assert all((tmp_path / name[1:]).read_bytes().startswith(b"\x7fELF") for name in order)
