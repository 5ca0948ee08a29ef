"""Asks a parent proxy for a connection, by CONNECT or SOCKS5, and reads its reply but no byte beyond it.

Only the parent's status is ever quoted, since its error pages may repeat the credentials. The caller sets the
deadline.
"""

import asyncio
import base64
import re
import socket
from dataclasses import replace

from outgate.base.net import first_ready
from outgate.policy.hosts import Host, authority
from outgate.proxy.denial import Refusal
from outgate.proxy.parent.settings import ParentSettings

_MAX_REPLY = 16 * 1024
_HEAD_END = re.compile(rb"\n\r?\n")
_STATUS = re.compile(rb"HTTP/1\.[01] ([0-9]{3})[ \r\n]")
_NO_PASSWORD, _PASSWORD = b"\x00", b"\x02"
_SOCKS_ADDRESS_BYTES = {1: 4, 4: 16}
_SOCKS_NAME = 3
_SOCKS_REFUSALS = {2: "not allowed by its rules", 7: "command not supported"}
_SOCKS_FAILURES = {3: "network unreachable", 4: "host unreachable", 5: "connection refused", 6: "timed out"}


class Unreached(Exception):
    """The parent could not reach this address, but may reach another. The message is the cause."""


def authorization(settings: ParentSettings) -> bytes | None:
    if settings.user is None:
        return None
    return b"Basic " + base64.b64encode(f"{settings.user}:{settings.password}".encode())


def refused(detail: str) -> Refusal:
    """Return a refusal that retrying will not change."""
    refusal = Refusal.upstream(f"The parent proxy {detail}.", "proxy_configuration_error")
    refusal.answer = replace(refusal.answer, retry=False)
    return refusal


def wrong_credentials() -> Refusal:
    return refused("wants other credentials; the operator must check `user` and `password` of `parent_proxy`")


async def ask_http(sock: socket.socket, settings: ParentSettings, host: Host, port: int) -> None:
    target = authority(host, port).encode()
    lines = [b"CONNECT %s HTTP/1.1" % target, b"Host: " + target]
    if credentials := authorization(settings):
        lines.append(b"Proxy-Authorization: " + credentials)
    await _send(sock, b"\r\n".join([*lines, b"", b""]))
    if not (line := _STATUS.match(await _head(sock))):
        raise _garbled("HTTP")
    if 200 <= (status := int(line[1])) < 300:
        return
    if status == 407:
        raise wrong_credentials()
    if status >= 500:
        raise Unreached(f"status {status}")
    fix = "the operator must allow that there" + (", or set `forward_http`" if port == 80 else "")
    raise refused(f"refused CONNECT to this destination on port {port} (status {status}); {fix}")


async def ask_socks(sock: socket.socket, settings: ParentSettings, host: Host, port: int) -> None:
    await _log_in(sock, settings)
    if host.address is None:
        address = bytes([_SOCKS_NAME]) + _length_prefixed(host.text)
    else:
        address = (b"\x01" if host.address.version == 4 else b"\x04") + host.address.packed
    await _send(sock, b"\x05\x01\x00" + address + port.to_bytes(2))
    version, code, _, kind = await _take(sock, 4)
    if version != 5:
        raise _garbled("SOCKS5")
    if code in _SOCKS_REFUSALS:
        raise refused(f"refused this destination ({_SOCKS_REFUSALS[code]}); the operator must allow it there")
    if code:
        raise Unreached(_SOCKS_FAILURES.get(code, f"SOCKS5 error {code}"))
    size = (await _take(sock, 1))[0] if kind == _SOCKS_NAME else _SOCKS_ADDRESS_BYTES.get(kind)
    if size is None:
        raise _garbled("SOCKS5")
    await _take(sock, size + 2)


async def _log_in(sock: socket.socket, settings: ParentSettings) -> None:
    offered = _NO_PASSWORD if settings.user is None else _NO_PASSWORD + _PASSWORD
    await _send(sock, bytes([5, len(offered)]) + offered)
    version, method = await _take(sock, 2)
    if version != 5:
        raise _garbled("SOCKS5")
    if method not in offered:
        raise wrong_credentials()
    if method in _PASSWORD:
        await _send(
            sock, b"\x01" + _length_prefixed(settings.user or "") + _length_prefixed(settings.password)
        )
        if (await _take(sock, 2))[1]:
            raise wrong_credentials()


def _length_prefixed(text: str) -> bytes:
    return bytes([len(text.encode())]) + text.encode()


def _garbled(protocol: str) -> Refusal:
    return refused(f"did not answer in {protocol}; the operator must check the URL of `parent_proxy`")


async def _send(sock: socket.socket, data: bytes) -> None:
    await asyncio.get_running_loop().sock_sendall(sock, data)


async def _head(sock: socket.socket) -> bytes:
    """Read the reply's head. Bytes after it come from the origin, so they stay in the socket."""
    head = b""
    while len(head) < _MAX_REPLY:
        waiting = await _receive(sock, _MAX_REPLY - len(head), socket.MSG_PEEK)
        end = _HEAD_END.search(head + waiting, max(0, len(head) - 2))
        head += await _take(sock, end.end() - len(head) if end else len(waiting))
        if end or not b"HTTP/".startswith(head[:5]):
            return head
    raise refused(f"sent a reply of more than {_MAX_REPLY} bytes")


async def _take(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += await _receive(sock, size - len(data))
    return data


async def _receive(sock: socket.socket, size: int, flags: int = 0) -> bytes:
    while True:
        try:
            if data := sock.recv(size, flags):
                return data
        except BlockingIOError:
            await first_ready((sock,), 3600)
        else:
            raise ConnectionResetError
