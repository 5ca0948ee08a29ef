"""Sizes a microVM, so that the command gets what its limits state and the host still bounds the total."""

import os

from outgate.runtime.rootfs import scratch_bytes
from outgate.runtime.spec import CellSpec, Resources

_MIB = 1 << 20
_DEFAULT_MEMORY = 2048 * _MIB
_GUEST_MEMORY = 128 * _MIB  # for its kernel, the initrd and the init
_MONITOR_MEMORY = 384 * _MIB  # for the monitor, its copies of kernel and initrd, and the host agent
_MOST_CPUS = 8
_BLOCK, _INODE = 4096, 256


def command_memory(resources: Resources) -> int:
    return resources.memory_bytes or min(_DEFAULT_MEMORY, os.sysconf("SC_PHYS_PAGES") * _BLOCK // 2)


def guest_memory_mib(resources: Resources) -> int:
    wanted = command_memory(resources)
    return (wanted + wanted // 32 + _GUEST_MEMORY) // _MIB  # the kernel keeps a record of each page


def cpus(resources: Resources, *, kvm: bool) -> int:
    """Return the number of CPUs.

    Emulated CPUs slow the boot, so a guest gets more only if its limit says so.
    """
    stated = resources.cpu_millis and -(-resources.cpu_millis // 1000)
    return min(stated or (_MOST_CPUS if kvm else 1), _MOST_CPUS, len(os.sched_getaffinity(0)))


def scratch_files(spec: CellSpec) -> int:
    return scratch_bytes(spec) // _BLOCK + 64


def scratch_disk_bytes(spec: CellSpec) -> int:
    """Return the scratch disk's size, including space for the file system's own tables."""
    return (scratch_bytes(spec) + scratch_files(spec) * _INODE) // _BLOCK * _BLOCK + 64 * _BLOCK


def host_limits(spec: CellSpec) -> Resources:
    """Return the limits for the monitor's cgroup. They include the scratch disk, which is in host memory."""
    if spec.resources.memory_bytes is None:
        return spec.resources
    total = guest_memory_mib(spec.resources) * _MIB + _MONITOR_MEMORY + scratch_disk_bytes(spec)
    return spec.resources._replace(memory_bytes=total)
