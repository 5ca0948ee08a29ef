"""Runs a command on an emulated machine that has a working KVM, for hosts that have none.

    sudo TEST_FIRECRACKER=/path/to/firecracker .venv/bin/python -m tests.lab.emulated_host [COMMAND...]

QEMU emulates one AMD processor with its virtualization, and boots the test image's kernel on it. That machine
sees this one's files read-only, under a layer in its own memory, and has no network device. Firecracker and
the jailer beside it (or TEST_JAILER) are in its /usr/local/bin. The default command is the Firecracker tests.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from outgate.base import linux
from outgate.runtime.files import mounts
from outgate.runtime.vm.image.directory import open_image
from outgate.runtime.vm.image.kernel import module_files
from outgate.runtime.vm.initrd import write_initrd
from tests.lab.seal import REPOSITORY
from tests.lab.vm_image import image_path
from tests.lab.world import find_program

_VIRTIOFSD = ("/usr/lib/qemu/virtiofsd", "/usr/libexec/virtiofsd")
_MODULES = """
    crc32c_generic virtio_pci virtio_blk virtiofs overlay kvm_amd tun veth dummy nft_ct
    nft_fib_inet nft_limit nft_log nft_reject_inet nft_socket nft_tproxy nfnetlink_log
""".split()  # noqa: SIM905
_MEMORY = "3G"
_SCRATCH_BYTES = 16 << 30
_MS_BIND = 1 << 12

# /tmp is a disk, since the tmpfs of older kernels cannot map ids as a workspace needs.
_INIT = """#!/bin/sh
set -e
busybox mount -t devtmpfs dev /dev
busybox mount -t proc proc /proc
for module in {modules}; do busybox insmod /host/$module.ko; done
busybox mkdir /lower /layer /new
busybox mount -t virtiofs -o ro files /lower
busybox mount -t tmpfs layer /layer
busybox mkdir /layer/upper /layer/work
busybox mount -t overlay -o lowerdir=/lower,upperdir=/layer/upper,workdir=/layer/work root /new
busybox mount -t ext4 /dev/vda /new/tmp
busybox chmod 1777 /new/tmp
for path in {in_tmp}; do busybox mkdir -p "/new$path"; busybox mount --bind "/lower$path" "/new$path"; done
busybox mount -t tmpfs -o mode=755 run /new/run
busybox mount -t proc proc /new/proc
busybox mount -t sysfs sys /new/sys
busybox mount -t cgroup2 cgroup /new/sys/fs/cgroup
echo +cpu +memory +pids > /new/sys/fs/cgroup/cgroup.subtree_control
busybox mkdir -p /dev/pts /dev/shm /new/usr/local/bin
busybox mount -t devpts -o ptmxmode=666 pts /dev/pts
busybox mount -t tmpfs shm /dev/shm
busybox chmod 666 /dev/net/tun
busybox ln -s /proc/self/fd /dev/fd
busybox ln -s fd/0 /dev/stdin; busybox ln -s fd/1 /dev/stdout; busybox ln -s fd/2 /dev/stderr
busybox mount --rbind /dev /new/dev
busybox ip link set lo up
busybox cp /host/firecracker /host/jailer /new/usr/local/bin
busybox cp /bin/busybox /host/job /new/run
exec busybox switch_root /new /run/busybox sh /run/job
"""
_JOB = """
cd {directory}
{{ /usr/bin/env -i {command} </dev/null 2>&1; echo $? >/dev/ttyS1; }} | /run/busybox cat
/run/busybox stty -F /dev/ttyS0 -onlcr  # which waits until all is written
/run/busybox reboot -f
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--modules", type=Path, help="all modules of the test image's kernel")
    parser.add_argument("--minutes", type=float, default=90, help="when to give up (default: 90)")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    command = options.command or ["pytest", "-k", "firecracker"]
    if os.geteuid():
        sys.exit("The emulated host needs root, to share this machine's files.")
    if not (image := image_path()):
        sys.exit("There is no test image; build one with `outgate image build` and set TEST_VM_IMAGE.")
    files = _programs() | _modules(options.modules or _cached_modules(image))
    with tempfile.TemporaryDirectory(prefix="emulated-host-") as name:
        return _run(Path(name), image, files, command, 60 * options.minutes)


def _programs():
    firecracker = Path(os.environ.get("TEST_FIRECRACKER", ""))
    jailer = Path(os.environ.get("TEST_JAILER") or firecracker.parent / "jailer")
    if not (firecracker.is_file() and jailer.is_file()):
        sys.exit("Set TEST_FIRECRACKER to the binary, and TEST_JAILER too unless `jailer` is beside it.")
    return {"firecracker": firecracker.read_bytes(), "jailer": jailer.read_bytes()}


def _cached_modules(image):
    """Find the kernel modules in the cache that `.ci/run` keeps beside the image."""
    parts = json.loads((image / "image.json").read_text()).get("parts", [])
    return next((image.parent / "vm-state/vm-parts" / part for part in parts if "kernel-" in part), image)


def _modules(directory):
    """Return the modules, each after its dependencies. One that has no file is taken to be built in."""
    files, chosen = module_files(directory), {}
    if "kvm_amd" not in files:
        sys.exit(
            f"{directory} has no kvm-amd.ko; give --modules the uncompressed modules of the image's kernel."
        )

    def add(name):
        if name in files and f"{name}.ko" not in chosen:
            content = files[name].read_bytes()
            for other in re.search(rb"\0depends=([ -~]*)", content)[1].decode().split(","):
                add(other.replace("-", "_"))
            chosen[f"{name}.ko"] = content

    for name in _MODULES:
        add(name)
    return chosen


def _run(directory, image, files, command, seconds):
    needed = sorted({REPOSITORY.resolve(), image, Path(sys.prefix), Path(sys.base_prefix)})
    _write_initrd(directory / "initrd", image, files, command, needed)
    with (directory / "scratch").open("wb") as scratch:
        scratch.truncate(_SCRATCH_BYTES)
    subprocess.run([find_program("mke2fs"), "-qt", "ext4", "-O", "^has_journal", scratch.name], check=True)
    with _share(directory, needed) as server:
        try:
            subprocess.run(_qemu(directory, image), stdin=subprocess.DEVNULL, timeout=seconds, check=True)
        except subprocess.TimeoutExpired:
            sys.exit(f"The emulated host was stopped after {seconds:g} s.")
        except subprocess.CalledProcessError:
            sys.exit(f"QEMU failed. {(directory / 'complaints').read_text()}")
        finally:
            server.kill()
    status = (directory / "status").read_text().strip()
    return int(status) if status else "The emulated host ended before its command did."


def _write_initrd(path, image, files, command, needed):
    variables = {
        "PATH": f"{Path(sys.executable).parent}:/usr/local/bin:{os.environ['PATH']}:/usr/sbin:/sbin",
        "HOME": Path.home(),
        "LC_ALL": "C.UTF-8",
        "TEST_VM_IMAGE": image,
        "OUTGATE_VM_IMAGE": image,
    }
    words = [*(f"{name}={value}" for name, value in variables.items()), *command]
    job = _JOB.format(directory=shlex.quote(str(REPOSITORY)), command=shlex.join(words))
    init = _INIT.format(
        modules=" ".join(name.removesuffix(".ko") for name in files if name.endswith(".ko")),
        in_tmp=shlex.join(str(each) for each in needed if each.is_relative_to("/tmp")),
    )
    added = {f"host/{name}": content for name, content in (files | {"job": job.encode()}).items()}
    write_initrd(path, open_image(image).initrd, added | {"init": init.encode()})


def _share(directory, needed):
    """Start virtiofsd for the root file system and `needed`, with private, read-only mounts."""
    if not (program := next(filter(shutil.which, _VIRTIOFSD), None)):
        sys.exit("The emulated host needs virtiofsd; Debian 12 has it in qemu-system-common.")
    (shared := directory / "shared").mkdir()

    def mount():
        linux.unshare_mounts()
        linux.prctl(linux.PR_SET_PDEATHSIG, 9)
        for path in (Path("/"), *(each for each in needed if each.stat().st_dev != os.stat("/").st_dev)):
            (place := shared / path.relative_to("/")).mkdir(parents=True, exist_ok=True)
            linux.call("mount", os.fsencode(path), os.fsencode(place), None, _MS_BIND, None)
            mounts.make_read_only(place)

    with (
        socket.create_server(str(directory / "files"), family=socket.AF_UNIX) as listener,
        (directory / "complaints").open("w") as complaints,  # it has one at every normal end too
    ):
        settings = f"source={shared},cache=always,log_level=err"
        return subprocess.Popen(
            [program, f"--fd={listener.fileno()}", "-o", settings],
            pass_fds=[listener.fileno()],
            stderr=complaints,
            preexec_fn=mount,
        )


def _qemu(directory, image):
    return [
        *(find_program("qemu-system-x86_64"), "-nodefaults", "-display", "none", "-no-reboot"),
        *("-machine", "q35,memory-backend=memory", "-accel", "tcg", "-cpu", "max,la57=off", "-smp", "1"),
        # Its clock counts instructions, so deadlines inside hold however slow or busy this machine is.
        *("-icount", "shift=0"),
        *("-m", _MEMORY, "-object", f"memory-backend-memfd,id=memory,size={_MEMORY},share=on"),
        *("-chardev", f"socket,id=files,path={directory}/files"),
        *("-device", "vhost-user-fs-pci,chardev=files,tag=files"),
        *("-drive", f"file={directory}/scratch,format=raw,if=virtio,cache=unsafe"),
        *("-serial", "stdio", "-serial", f"file:{directory}/status"),
        *("-kernel", open_image(image).kernel, "-initrd", directory / "initrd"),
        # With fine timers, a guest can take its timer interrupt again inside the handler, and deadlock.
        *("-append", "console=ttyS0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests highres=off"),
    ]


if __name__ == "__main__":
    sys.exit(main())
