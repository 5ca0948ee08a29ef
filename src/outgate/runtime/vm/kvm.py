"""Checks that KVM really works, and does not merely exist.

Some nested hosts run a few instructions well and then hang every Linux guest. So the probe boots the image's
own kernel as far as Python, with a deadline. The answer is cached until the host restarts.
"""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TextIO

from outgate.base import linux
from outgate.runtime.backend import Unavailable
from outgate.runtime.namespaces import is_host_root
from outgate.runtime.vm.guest.pumps import wait
from outgate.runtime.vm.image.directory import VmImage
from outgate.runtime.vm.initrd import ARGUMENTS, PYTHON, write_initrd
from outgate.runtime.vm.launcher import Boot, Launcher, last_complaint

DEVICE = Path("/dev/kvm")
TIMEOUT_SECONDS = 10

_VERSION = 1
_ROOTS_DIRECTORY = Path("/run")
_SIGN = b"the guest is alive"
_INIT = PYTHON + b"import time\ntime.sleep(0.01)\nprint('%s', flush=True)\ntime.sleep(60)\n" % _SIGN


def missing() -> Unavailable | None:
    if not DEVICE.exists():
        return Unavailable(f"there is no {DEVICE}")
    if not os.access(DEVICE, os.R_OK | os.W_OK):
        return Unavailable(f"this user may not open {DEVICE}", "sudo adduser $USER kvm")
    return None


def unavailable(
    launcher: Launcher, image: VmImage, state: Path | None, *, afresh: bool = False
) -> Unavailable | None:
    """Return why KVM cannot be used, or None. `state` caches that for a user with no runtime directory."""
    if known := missing():
        return known
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    key = f"{type(launcher).__name__} {image.kernel_release} {image.kernel.stat().st_size}"
    with _locked_answers(state) as file:
        answers = _read(file, boot)
        if afresh or key not in answers:
            answers[key] = _probe(launcher, image)
            with suppress(OSError):
                file.truncate(0)
                json.dump({"version": _VERSION, "boot": boot, "answers": answers}, file)
                file.flush()
    return Unavailable(cause) if (cause := answers[key]) else None


@contextmanager
def _locked_answers(state: Path | None) -> Iterator[TextIO]:
    """Lock the cached answers, so that concurrent runs share one probe. A stalled probe is not waited for."""
    directory = _ROOTS_DIRECTORY if is_host_root() else os.environ.get("XDG_RUNTIME_DIR") or state
    with ExitStack() as stack:
        file: TextIO | None = None
        if directory:
            with suppress(OSError):
                flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
                file = stack.enter_context(
                    open(os.open(Path(directory, "outgate-kvm.json"), flags, 0o600), "r+")
                )
        file = file or stack.enter_context(tempfile.TemporaryFile("a+"))
        until = time.monotonic() + 2 * TIMEOUT_SECONDS
        while time.monotonic() < until:
            with suppress(BlockingIOError):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        yield file


def _read(file: TextIO, boot: str) -> dict[str, str | None]:
    with suppress(ValueError, LookupError, TypeError):
        file.seek(0)
        kept = json.load(file)
        if (kept["version"], kept["boot"]) == (_VERSION, boot):
            return dict(kept["answers"])
    return {}


def _probe(launcher: Launcher, image: VmImage) -> str | None:
    """Boot a guest on KVM. Return why that failed, or None."""
    with tempfile.TemporaryDirectory(prefix="outgate-kvm-") as name:
        directory = Path(name)
        boot = Boot(directory / "kernel", directory / "initrd", ARGUMENTS, 256, 1)
        shutil.copyfile(image.kernel, boot.kernel)
        write_initrd(boot.initrd, image.initrd, {"init": _INIT})
        process = subprocess.Popen(
            launcher.trial(boot, directory),
            env={},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=_drop_privileges,
        )
        assert process.stdout
        try:
            return _listen(process, process.stdout.fileno())
        finally:
            process.kill()
            process.stdout.close()
            with suppress(subprocess.TimeoutExpired):  # a broken KVM may not even let it die
                process.wait(1)


def _listen(process: subprocess.Popen[bytes], console: int) -> str | None:
    said, until = b"", time.monotonic() + TIMEOUT_SECONDS
    while (left := until - time.monotonic()) > 0 and wait([console], [], left)[0]:
        if not (more := os.read(console, 4096)):
            last = last_complaint(said.decode(errors="replace"))
            why = ascii(last[-200:])[1:-1] or _silent_end(process)
            return f"{DEVICE} exists, but a Linux guest fails on it ({why})"
        said = said[-4096:] + more
        if _SIGN in said:
            return None
    return f"{DEVICE} exists, but a Linux guest did not boot on it within {TIMEOUT_SECONDS} s"


def _silent_end(process: subprocess.Popen[bytes]) -> str:
    """Describe a silent exit. A monitor that its own seccomp filter kills prints nothing, and KVM is fine."""
    try:
        code = process.wait(TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        return "no message"
    if code < 0:
        return f"the monitor was ended by signal {-code}: {signal.strsignal(-code)}"
    return f"the monitor ended with status {code}"


def _drop_privileges() -> None:
    linux.clear_capability_sets()
    linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
    linux.die_with_parent()
