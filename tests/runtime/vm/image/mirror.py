"""A small signed apt repository on loopback, with a make-believe kernel and this host's Debian Python."""

import base64
import gzip
import hashlib
import re
import shutil
import struct
import subprocess
import tempfile
import threading
from email.utils import formatdate
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PASSWORD = "builder:s3same"
MODULES = {
    "virtio": "",
    "virtio_mmio": "virtio",
    "virtio_blk": "virtio",
    "virtio_net": "virtio,net_failover",
    "net_failover": "",
    "virtio-rng": "virtio",
    "overlay": "",
    "squashfs": "",
    "sound": "",
}


def run(*argv, **options):
    return subprocess.run(argv, check=True, capture_output=True, **options).stdout


def elf(release):
    return b"\x7fELF\x02\x01" + bytes(12) + b"\x3e\x00" + f"Linux version {release} (a test)".encode()


def bz_image(content, pack=gzip.compress):
    payload = pack(content) + (b"" if pack is gzip.compress else struct.pack("<I", len(content)))
    head = bytearray(1024 + 16)
    head[0x1F1], head[0x202:0x206], head[0x248:0x250] = 1, b"HdrS", struct.pack("<II", 16, len(payload))
    return bytes(head) + payload + b"the code that unpacks it"


def write_modules(directory, release):
    (directory / "kernel").mkdir(parents=True)
    (directory / "modules.builtin").write_text("kernel/fs/ext4/ext4.ko\n")
    for name, needs in MODULES.items():
        (directory / f"kernel/{name}.ko").write_text(f"\0depends={needs}\0vermagic={release} SMP\0")
    return directory


class _Handler(SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        del self.headers["If-Modified-Since"]  # two releases may be within one second
        if self.headers["Authorization"] == f"Basic {base64.b64encode(PASSWORD.encode()).decode()}":
            super().do_GET()
        else:
            self.send_error(401)

    def log_message(self, *_):
        pass


class Mirror:
    def __init__(self, suite):
        self.suite, self.directory, self._entries = suite, Path(tempfile.mkdtemp()), {}
        self._keys = Path(tempfile.mkdtemp())
        self.keyring, self.other_keyring = self._key("debian-archive"), self._key("vendor")
        self._add("python3-minimal", "1", _copy_python)
        self._add("libpython3-stdlib", "1")
        self._add("busybox-static", "1", lambda tree: _copy(shutil.which("busybox"), tree / "bin/busybox"))
        self.release_kernel("6.1.0-1")
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=self.directory))
        self.requests = self._server.requests = []
        self.url = f"http://{PASSWORD}@127.0.0.1:{self._server.server_port}/debian"
        (self.directory / "debian").symlink_to(".")
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        run("gpgconf", "--homedir", self._keys, "--kill", "gpg-agent")

    def release_kernel(self, release):
        def fill(tree):
            write_modules(tree / "lib/modules" / release, release)
            (tree / f"vmlinuz-{release}").write_bytes(bz_image(elf(release)))

        self._add(f"linux-image-{release}", release, fill)
        self._add("linux-image-cloud-amd64", release, depends=f"Depends: linux-image-{release}\n")
        index, place = "\n".join(self._entries.values()).encode(), self.directory / "dists" / self.suite
        (place / "main/binary-amd64").mkdir(parents=True, exist_ok=True)
        (place / "main/binary-amd64/Packages").write_bytes(index)
        text = (
            f"Codename: {self.suite}\nDate: {formatdate(1e9 + len(index), usegmt=True)}\n"
            "Architectures: amd64\nComponents: main\n"
            f"SHA256:\n {hashlib.sha256(index).hexdigest()} {len(index)} main/binary-amd64/Packages\n"
        )
        (place / "InRelease").write_bytes(
            self._gpg("-u", "debian-archive", "--clearsign", input=text.encode())
        )

    def _gpg(self, *words, **options):
        return run("gpg", "--homedir", self._keys, "--batch", "--passphrase=", *words, **options)

    def _key(self, name):
        self._gpg("--faked-system-time=1000000000", "--quick-generate-key", name, "ed25519", "sign", "never")
        (path := self.directory / f"{name}.gpg").write_bytes(self._gpg("--export", name))
        self.directory.chmod(0o755)
        return path

    def _add(self, name, version, fill=lambda tree: None, depends=""):
        control = (
            f"Package: {name}\nVersion: {version}\nArchitecture: amd64\n{depends}"
            "Maintainer: none\nDescription: for a test\n"
        )
        with tempfile.TemporaryDirectory() as tree:
            Path(tree, "DEBIAN").mkdir()
            Path(tree, "DEBIAN").chmod(0o755)
            Path(tree, "DEBIAN/control").write_text(control)
            fill(Path(tree))
            run("dpkg-deb", "-Znone", "--build", tree, file := self.directory / f"{name}_{version}.deb")
        digest = hashlib.sha256(file.read_bytes()).hexdigest()
        self._entries[name] = (
            f"{control}Filename: {file.name}\nSize: {file.stat().st_size}\nSHA256: {digest}\n"
        )


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _copy_python(tree):
    python = Path("/usr/bin/python3").resolve()  # mmdebstrap depends on it
    _copy(python, tree / "usr/bin/python3")
    unwanted = shutil.ignore_patterns("__pycache__", "config-*", "test", "lib2to3", "pydoc_data", "idlelib")
    stdlib = shutil.copytree(f"/usr/lib/{python.name}", tree / "usr/lib" / python.name, ignore=unwanted)
    binaries = [file for name in ("ctypes", "bz2", "lzma") for file in stdlib.glob(f"lib-dynload/_{name}.*")]
    for library in set(re.findall(r"(/\S+) \(0x", run("ldd", python, *binaries, text=True))):
        _copy(library, tree / "lib/x86_64-linux-gnu" / Path(library).name)
