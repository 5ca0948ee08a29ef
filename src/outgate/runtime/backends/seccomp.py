"""Compiles rules into a seccomp filter and loads it. A call through another ABI kills the process."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from outgate.base import linux
from outgate.runtime.backends.syscalls import NUMBERS, Argument, Rule

MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}  # in the order of NUMBERS' columns

_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_KILL, _ERROR, _NOTIFY, _ALLOW = 0x80000000, 0x00050000, 0x7FC00000, 0x7FFF0000
_CALL_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_X32, _NO_CALL = 0x40000000, 0xFFFFFFFF
_MODE_FILTER = 2
_SET_MODE_FILTER, _NEW_LISTENER, _WAIT_KILLABLE = 1, 1 << 3, 1 << 5
# A process can be under only one listener. Programs take EINVAL for a kernel that has none, and do without.
_NO_SECOND_LISTENER = Rule(
    "seccomp", errno.EINVAL, (Argument(0, _SET_MODE_FILTER), Argument(1, _NEW_LISTENER, _NEW_LISTENER))
)


def number_of(call: str, machine: str = os.uname().machine) -> int | None:
    return NUMBERS[call][list(MACHINES).index(machine)]


def build(rules: Iterable[Rule], machine: str = os.uname().machine) -> bytes:
    program = [
        _step(_LOAD, _MACHINE_AT),
        _step(_IF_EQUAL, MACHINES[machine], then=1),
        _step(_RETURN, _KILL),
        _step(_LOAD, _CALL_AT),
        _step(_IF_EQUAL, _NO_CALL, then=2),  # how a debugger skips a call
        _step(_IF_AT_LEAST, _X32, otherwise=1),
        _step(_RETURN, _KILL),
    ]
    for rule in rules:
        number = number_of(rule.call, machine)
        if number is not None:
            program += _steps(rule, number)
    return b"".join([*program, _step(_RETURN, _ALLOW)])


def load(program: bytes) -> None:
    """Apply the filter to this process and its descendants. Needs no_new_privs."""
    steps = ctypes.create_string_buffer(program)
    header = struct.pack("HP", len(program) // 8, ctypes.addressof(steps))
    linux.prctl(linux.PR_SET_SECCOMP, _MODE_FILTER, header)


def listen(calls: Iterable[str]) -> int | None:
    """Make these calls of this process and its descendants wait for an answer on the returned descriptor.

    This guards nothing. It needs CAP_SYS_ADMIN, and returns None where a container has its own listener.
    """
    program = [
        _step(_LOAD, _MACHINE_AT),
        _step(_IF_EQUAL, MACHINES[os.uname().machine], then=1),
        _step(_RETURN, _ALLOW),
        _step(_LOAD, _CALL_AT),
    ]
    for number in filter(None, map(number_of, calls)):
        program += [_step(_IF_EQUAL, number, otherwise=1), _step(_RETURN, _NOTIFY)]
    seccomp = number_of("seccomp") or 0
    program += [*_steps(_NO_SECOND_LISTENER, seccomp), _step(_RETURN, _ALLOW)]
    steps = ctypes.create_string_buffer(b"".join(program))
    header = struct.pack("HP", len(program), ctypes.addressof(steps))
    for flags in (_NEW_LISTENER | _WAIT_KILLABLE, _NEW_LISTENER):  # the first needs Linux 5.19
        with suppress(OSError):
            return linux.call("syscall", seccomp, _SET_MODE_FILTER, flags, header)
    return None


def _steps(rule: Rule, number: int) -> Iterator[bytes]:
    """Yield the BPF instructions of one rule. Each test that fails jumps past the rule's end."""
    left = 3 * len(rule.when) + 1
    yield _step(_LOAD, _CALL_AT)
    yield _step(_IF_EQUAL, number, otherwise=left)
    for argument in rule.when:
        left -= 3
        yield _step(_LOAD, _ARGUMENTS_AT + 8 * argument.position)  # the low half: both are little-endian
        yield _step(_AND, argument.mask)
        yield _step(_IF_EQUAL, argument.value, otherwise=left)
    yield _step(_RETURN, _ALLOW if rule.error is None else _ERROR | rule.error)


def _step(code: int, operand: int, then: int = 0, otherwise: int = 0) -> bytes:
    return struct.pack("HBBI", code, then, otherwise, operand)
