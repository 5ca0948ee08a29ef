"""A host that must not be reached. It records each connection, and answers in plain HTTP on every port."""

import socket

from tests.lab.raw import RawOrigin
from tests.lab.waiting import DEADLINE

PORTS = (22, 80, 443, 8080)
REPLY = b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\nConnection: close\r\n\r\ncanary"


class Canary:
    def __init__(self, world, *addresses):
        self.address = addresses[0]
        self._servers = [
            RawOrigin(world.listen(address, port), _answer) for address in addresses for port in PORTS
        ]

    @property
    def connections(self):
        """The address and port that each connection came to."""
        return [(server.address, server.port) for server in self._servers for _ in server.connections]

    def assert_untouched(self):
        """Assert that nothing has connected. As the control, assert that a direct connection is noticed."""
        assert not (seen := self.connections), f"The canary was reached at {seen}."
        for server in self._servers:
            with socket.create_connection((server.address, server.port), DEADLINE) as control:
                control.sendall(b"control")
                assert control.recv(len(REPLY)) == REPLY
            assert server.connections, f"The canary at {server.address} missed the control."
        self.reset()

    def reset(self):
        for server in self._servers:
            server.reset()


def _answer(sock):
    sock.recv(65536)
    sock.sendall(REPLY)
