"""The filter on this kernel, in a child; and for both architectures in a small interpreter."""

import ctypes
import errno
import os
import signal
import socket
import struct
import subprocess
import sys
import termios

import pytest

from outgate.runtime.backends import seccomp, syscalls

ALLOW, KILL, ERROR = 0x7FFF0000, 0x80000000, 0x50000
HIGH = 1 << 32
CASES = [
    ("socket", (socket.AF_INET, socket.SOCK_STREAM), None),
    ("socket", (socket.AF_INET6, socket.SOCK_DGRAM | socket.SOCK_CLOEXEC, socket.IPPROTO_UDP), None),
    *(
        ("socket", (family, kind, protocol), errno.EPROTONOSUPPORT)
        for family in (socket.AF_INET, socket.AF_INET6)
        # SCTP twice, SMC, MPTCP, L2TP and DCCP
        for kind, protocol in ((5, 0), (1, 132), (1, 256), (1, 262), (2, 115), (6, 0))
    ),
    ("socket", (socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP), errno.EPERM),
    ("ioctl", (-1, termios.TIOCSETD), errno.EPERM),
    ("socket", (socket.AF_UNIX, socket.SOCK_DGRAM), None),
    ("socket", (socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE), None),
    ("socket", (socket.AF_NETLINK, socket.SOCK_RAW, 15), errno.EAFNOSUPPORT),
    *(("socket", (family, socket.SOCK_DGRAM), errno.EAFNOSUPPORT) for family in (17, 38, 40, 40 | HIGH)),
    *(("ioctl", (-1, request), errno.EPERM) for request in (termios.TIOCSTI, termios.TIOCSTI | HIGH, 0x541C)),
    *((call, (), errno.ENOSYS) for call in ("io_uring_setup", "keyctl", "add_key", "clone3", "openat2")),
    ("bpf", (), errno.EPERM),
    ("unshare", (os.CLONE_NEWUSER,), errno.EPERM),
    ("unshare", (0,), None),
    ("fchmod", (-1, 0o4755), errno.EPERM),
    ("fchmodat", (-1, 0, 0o2755), errno.EPERM),
    ("mknodat", (-1, 0, 0o104755), errno.EPERM),
    ("openat", (-1, 0, os.O_CREAT, 0o4755), errno.EPERM),
    ("openat", (-1, 0, os.O_TMPFILE, 0o2755), errno.EPERM),
]
PRELUDE = """
import ctypes, errno, socket
from outgate.base import linux
from outgate.runtime.backends import kernel, seccomp, syscalls
def call(*words):
    try:
        linux.call("syscall", *words, *[0] * (7 - len(words)))
    except OSError as error:
        return error.errno
linux.prctl(linux.PR_SET_NO_NEW_PRIVS, 1)
seccomp.load(seccomp.build(syscalls.for_host_kernel(unix_sockets=True)))
"""


def number(call, machine):
    return syscalls.NUMBERS[call][list(seccomp.MACHINES).index(machine)]


def verdict(machine, call, arguments=(), abi=None):
    program = seccomp.build(syscalls.for_host_kernel(unix_sockets=True), machine)
    words = [ctypes.c_uint64(each).value for each in (*arguments, *[0] * (6 - len(arguments)))]
    data = struct.pack("<IIQ6Q", call, abi or seccomp.MACHINES[machine], 0, *words)
    at = held = 0
    while True:
        code, then, otherwise, operand = struct.unpack_from("HBBI", program, 8 * at)
        at += 1
        match code:
            case 0x20:
                held = struct.unpack_from("<I", data, operand)[0]
            case 0x54:
                held &= operand
            case 0x15:
                at += then if held == operand else otherwise
            case 0x35:
                at += then if held >= operand else otherwise
            case 0x06:
                return operand


def filtered(code):
    return subprocess.run([sys.executable, "-c", PRELUDE + code], capture_output=True, text=True, check=False)


def test_this_kernel_gives_the_tables_answers():
    calls = [(number(call, os.uname().machine), *arguments) for call, arguments, _ in CASES]
    plain = [tuple(map(int, call)) for call in calls]
    done = filtered(f"print([call(*each) for each in {plain}])")
    assert done.stdout.strip() == str([error for *_, error in CASES]), done.stderr


def test_an_x32_call_kills():
    assert filtered("call(0x40000000 | 39)").returncode == -signal.SIGSYS


@pytest.mark.parametrize("machine", seccomp.MACHINES)
def test_each_architecture(machine):
    for call, arguments, error in CASES:
        assert verdict(machine, number(call, machine), arguments) == (ERROR | error if error else ALLOW), call
    assert verdict(machine, number("openat", machine), (-1, 0, os.O_DIRECTORY, 0o7777)) == ALLOW
    for foreign in (0x40000003, 0x40000028):  # i386 and 32-bit Arm
        assert verdict(machine, 20, abi=foreign) == KILL
