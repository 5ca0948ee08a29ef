"""The types of the plan, which the host passes to the guest's init as a marshalled file in the initrd."""

from typing import TypedDict


class Network(TypedDict):
    address: bytes
    gateway: bytes
    gateway_mac: bytes
    address_v6: bytes
    gateway_v6: bytes
    relays: list[tuple[int, int]]  # of published ports: where each listens, and where it leads


class Files(TypedDict):
    rootfs_bytes: int  # the size of the rootfs's disk, by which it is known
    root_type: str | None  # of the image's disk; None if the rootfs is the whole root
    mounts: list[tuple[str, bool]]  # what is taken from the rootfs whole, and whether it is writable
    pins: list[str]  # what must not be moved or removed
    shm_bytes: int
    workspace: str
    top: str  # the directory that holds all that the host takes back; "" is the root
    wanted: list[str]  # the parts of `top` whose changes the host takes; "" is all of it


class Command(TypedDict):
    argv: list[str]
    env: dict[str, str]
    uid: int
    gid: int
    memory_bytes: int
    processes: int | None
    descriptors: tuple[int, int]
    seccomp: bytes


class Plan(TypedDict):
    channel: str
    network: Network
    files: Files
    command: Command
    streams: list[int]  # the stream behind each of stdin, stdout and stderr
    terminal: tuple[bytes, bytes] | None  # its modes and its size, as the kernel has them
