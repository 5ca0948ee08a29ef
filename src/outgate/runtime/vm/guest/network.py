"""Configures the guest's network interface. Nothing here confines the guest; the gateway namespace does."""

from __future__ import annotations

import _socket
import fcntl
import os
import struct

from . import system

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .plan import Network

_ADD_ROUTE, _SET_FLAGS, _SET_ADDRESS, _SET_MASK, _SET_NEIGHBOUR = 0x890B, 0x8914, 0x8916, 0x891C, 0x8955
_UP, _VIA_GATEWAY, _PERMANENT, _ETHERNET = 1, 3, 6, 1
_DEVICE = b"eth0"
_SETTINGS = "/proc/sys/net"


def connect(network: Network) -> None:
    has_ipv6 = os.path.exists(f"{_SETTINGS}/ipv6")
    system.write(f"{_SETTINGS}/ipv4/ip_unprivileged_port_start", 0)
    system.write(f"{_SETTINGS}/ipv4/ping_group_range", f"0 {2**31 - 1}")
    if has_ipv6:
        for name, value in (("addr_gen_mode", 1), ("accept_dad", 0), ("accept_ra", 0)):
            system.write(f"{_SETTINGS}/ipv6/conf/eth0/{name}", value)
    anywhere, gateway = _address(bytes(4)), _address(network["gateway"])
    _ask(
        _socket.AF_INET,
        *((_SET_FLAGS, struct.pack("16sH22x", name, _UP)) for name in (b"lo", _DEVICE)),
        (_SET_ADDRESS, struct.pack("16s24s", _DEVICE, _address(network["address"]))),
        (_SET_MASK, struct.pack("16s24s", _DEVICE, _address(b"\xff\xff\xff\xfc"))),
        (
            _SET_NEIGHBOUR,
            struct.pack("16sH14si16x16s", gateway, _ETHERNET, network["gateway_mac"], _PERMANENT, _DEVICE),
        ),
        (_ADD_ROUTE, struct.pack("8x16s16s16sH62x", anywhere, gateway, anywhere, _VIA_GATEWAY)),
    )
    if has_ipv6:
        index = _socket.if_nametoindex("eth0")
        _ask(
            _socket.AF_INET6,
            (_SET_ADDRESS, struct.pack("16sIi", network["address_v6"], 64, index)),
            (_ADD_ROUTE, struct.pack("32x16s8xI12xIi", network["gateway_v6"], 1, _VIA_GATEWAY, index)),
        )


def _address(packed: bytes) -> bytes:
    return struct.pack("H2x4s8x", _socket.AF_INET, packed)


def _ask(family: int, *requests: tuple[int, bytes]) -> None:
    sock = _socket.socket(family, _socket.SOCK_DGRAM)
    for request, argument in requests:
        fcntl.ioctl(sock.fileno(), request, argument)
    sock.close()
