"""The client that sinks, the webhook and secrets' sources share."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from outgate.base.http_client import MAX_REPLY_BYTES, HttpClient, open_socket


@asynccontextmanager
async def client_of(handler):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        await handler(reader, writer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0, family=socket.AF_INET) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
        yield HttpClient(url, 600, lambda: open_socket(url, 600, None))


@pytest.mark.parametrize(
    ("head", "size", "complete"),
    [
        ("Content-Length: 5", 5, True),
        ("Content-Length: 6", 5, False),
        ("Connection: close", MAX_REPLY_BYTES, True),
        ("Connection: close", MAX_REPLY_BYTES + 1, False),
    ],
)
async def test_a_reply_is_bounded_and_a_redirect_is_not_followed(head, size, complete):
    async def handler(_, writer):
        writer.write(f"HTTP/1.1 302 Found\r\nLocation: /other\r\n{head}\r\n\r\n".encode() + bytes(size))

    async with client_of(handler) as client:
        response = await client.request_once("GET", {})
    assert (response.status, response.complete) == (302, complete)
    assert len(response.body) == min(size, MAX_REPLY_BYTES)


async def test_cancelling_a_request_closes_its_connection():
    asked, closed = asyncio.Event(), asyncio.Event()

    async def handler(reader, _):
        asked.set()
        await reader.read()
        closed.set()

    async with client_of(handler) as client, asyncio.timeout(30):
        request = asyncio.create_task(client.request_once("GET", {}))
        await asked.wait()
        request.cancel()
        await closed.wait()
    assert request.cancelled()
