import json
import os
import platform
import re
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from outgate.base.state_dir import StateDir
from outgate.runtime.vm.image.directory import default_image, open_image
from tests.lab.cells import Cells
from tests.lab.gateway import OUTGATE
from tests.lab.stand_in import stand_in
from tests.lab.waiting import wait_for
from tests.runtime import layouts
from tests.runtime.vm.image.mirror import Mirror, bz_image, elf, run, write_modules

pytestmark = pytest.mark.needs("apt-get", "busybox", "gpg", "mksquashfs", "mmdebstrap", "umoci")
PARTS = ["kernel", "initrd", "root", "modules"]


@pytest.fixture(scope="module")
def mirror(shared_lab):
    mirror = Mirror(platform.freedesktop_os_release()["VERSION_CODENAME"])
    yield mirror
    mirror.close()


class Host:
    """A user whose apt knows the test's mirror, and a vendor's that is down."""

    def __init__(self, mirror):
        self.home = Path(tempfile.mkdtemp())
        self.state, self.out, self.root = (self.home / name for name in ("state", "an image", "root"))
        self.root.mkdir()
        (self.root / "hello").write_text("one")
        self.sources = self.home / "sources.list"
        self.sources.write_text(
            f"deb [signed-by={mirror.keyring}] {mirror.url} {mirror.suite} main\n"
            f"deb [signed-by={mirror.other_keyring}] http://127.0.0.1:1/vendor {mirror.suite} main\n"
        )
        (self.home / "etc").mkdir()
        (self.home / "apt.conf").write_text(
            f'Dir::Etc "{self.home}/etc"; Dir::Etc::SourceList "{self.sources}"; Acquire::Check-Date "false";'
            f'APT::Update::Post-Invoke {{ "touch {self.home}/hook-ran"; }};\n'
        )

    def start(self, *flags, **options):
        env = {"APT_CONFIG": f"{self.home}/apt.conf", "OUTGATE_STATE_DIR": str(self.state)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*OUTGATE, "image", "build", "--json", *flags]
        return subprocess.Popen(command, env=env, cwd=self.home, **pipes, **options)

    def finish(self, process):
        output, errors = process.communicate()
        assert process.returncode == 0, errors
        assert "s3same" not in output + errors
        return json.loads(output)

    def build(self, *flags):
        return self.finish(self.start("--root", self.root, "--out", self.out, *flags))

    def refusal(self, *flags, **options):
        process = self.start(*flags, **options)
        errors = process.communicate()[1]
        assert process.returncode == 2, errors
        assert "Traceback" not in errors and "s3same" not in errors
        return errors.splitlines()[-1]


@pytest.fixture
def host(mirror):
    host = Host(mirror)
    yield host
    shutil.rmtree(host.home)


def read(image, name):
    return run("unsquashfs", "-cat", image.root, name, text=True)


def test_each_part_is_built_again_only_when_its_inputs_change(host, mirror):
    first = host.build()
    assert first["built"] == PARTS
    image = open_image(host.out)
    assert image.kernel.read_bytes() == elf(first["kernel_release"])
    assert read(image, "hello") == "one"
    bytecode = re.search(rb"(?s)guest/__pycache__/wire\.[\w-]+\.pyc\0+..\r\n(.)", image.initrd.read_bytes())
    assert bytecode[1] == b"\3"  # checked against its source, so an old image boots a newer init
    assert not any(b"s3same" in file.read_bytes() for file in host.out.iterdir())
    assert not (host.home / "hook-ran").exists()

    mirror.release_kernel("6.1.0-2")
    mirror.requests.clear()
    assert host.build() == first | {"built": [], "changed": False}
    (host.root / "hello").write_text("two")
    assert host.build()["built"] == ["root"]
    assert read(image, "hello") == "two"
    assert mirror.requests == []

    assert host.build("--refresh")["built"] == ["kernel", "modules"]
    assert open_image(host.out).kernel_release == "6.1.0-2"
    image.initrd.write_bytes(b"damaged")
    assert host.build()["changed"]
    assert b"/modules/virtio_blk.ko\n" in image.initrd.read_bytes()


def test_an_ordinary_user_builds_the_default_image_from_oci_with_their_own_kernel(host):
    layers = {"closed": 0, "closed/file": b"inside", "gone": b"", "link": "/etc/passwd"}, {".wh.gone": b""}
    digest = layouts.image(host.home / "layout", *layers, env=["PATH=/opt/bin"])["digest"]
    (host.home / "bzImage").write_bytes(bz_image(elf("6.9.9")))
    write_modules(host.home / "modules", "6.9.9")
    if user := Cells.as_ordinary_user():
        run("chown", "-R", f"{user['user']}:{user['group']}", host.home)
    flags = ("--from", f"oci:layout@{digest}", "--kernel", "bzImage", "--modules", "modules")
    host.finish(host.start(*flags, **user))
    image = open_image(default_image(StateDir(host.state)))
    assert (image.kernel_release, image.env) == ("6.9.9", {"PATH": "/opt/bin"})
    assert read(image, "closed/file") == "inside"
    listing = run("unsquashfs", "-lln", image.root, text=True)
    assert "link -> /etc/passwd" in listing and "gone" not in listing
    assert {line.split()[1] for line in listing.splitlines()} == {"0/0"}
    run("chmod", "-R", "u+rwX", host.home)


def test_two_builds_at_once_share_the_work_and_ctrl_c_keeps_the_old_image(host):
    flags = ("--root", host.root, "--out", host.out)
    both = [host.start(*flags), host.start(*flags)]
    assert sorted(host.finish(process)["built"] for process in both) == [[], PARTS]

    (host.root / "hello").write_text("two")
    mark = host.home / "packing"
    with stand_in(
        "mksquashfs", f'echo half > "$2"; echo $$ > {mark}.new; mv {mark}.new {mark}; exec sleep 600'
    ):
        process = host.start(*flags, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        wait_for(lambda: mark.exists() and psutil.Process(process.pid).status() == "sleeping", "packing")
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert not os.path.exists(f"/proc/{mark.read_text().strip()}")
    assert read(open_image(host.out), "hello") == "one"
    assert not list(host.home.rglob("*.partial"))

    run(
        shutil.which("mke2fs", path="/usr/sbin:/sbin"), "-t", "ext4", "-d", host.root, host.home / "own", "4M"
    )
    assert host.finish(host.start("--root", "own", "--out", host.out))["root_type"] == "ext4"
    assert (host.out / "root.img").read_bytes() == (host.home / "own").read_bytes()


def test_a_list_signed_by_another_key_is_refused_even_if_the_host_trusts_anything(host, mirror):
    with (host.home / "apt.conf").open("a") as settings:
        settings.write('Acquire::AllowInsecureRepositories "true"; APT::Get::AllowUnauthenticated "true";\n')
    flags = ("--root", host.root, "--mirror", mirror.url, "--keyring", mirror.other_keyring)
    assert "not signed" in host.refusal(*flags)
    assert not default_image(StateDir(host.state)).exists()


def test_a_package_that_differs_from_the_signed_list_is_refused(host, mirror):
    file = mirror.directory / "busybox-static_1.deb"
    content = file.read_bytes()
    file.write_bytes(content.replace(b"BusyBox", b"EvilBox"))
    try:
        assert "Hash Sum mismatch" in host.refusal("--root", host.root)
    finally:
        file.write_bytes(content)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--package=-oDebug::x=1"], "not a Debian package's name"),
        (["--package=git", "--root=root"], "only one"),
        (["--root=."], "keep the two apart"),
        (["--out=root"], "holds other files"),
        (["--modules=root"], "give --kernel too"),
        (["--kernel=sources.list"], "not a whole Linux kernel"),
        (["--mirror=http://a.test/\nTrusted: yes"], "not a URL"),
    ],
)
def test_bad_flags_are_explained(host, flags, words):
    assert words in host.refusal(*flags)
    assert (host.root / "hello").exists()


def test_a_host_without_a_debian_mirror_is_told_the_flags(host):
    host.sources.write_text("")
    assert "give --mirror" in host.refusal()
