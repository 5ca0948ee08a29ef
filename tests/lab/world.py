"""The world: a second network namespace, joined to the sealed one by a veth.

Neither side has a default route. A socket stays in the namespace that it was made in, so any thread can
serve the world's sockets. The namespace has no name and ends with this process.
"""

import contextlib
import os
import shutil
import socket
import subprocess

from tests.lab import addresses as at

_GATEWAY_MAC, _WORLD_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02"
_FORBIDDEN = (at.PRIVATE, at.PRIVATE_V6, at.LINK_LOCAL)
_IP_FREEBIND = 15


def find_program(name):
    """A program's path, or None. An ordinary user's PATH often lacks the sbin directories."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


class World:
    def __init__(self):
        if _has_routes():
            raise RuntimeError("The world can only be joined to a freshly sealed process.")
        home = _current_namespace()
        os.unshare(os.CLONE_NEWNET)
        self._namespace = _current_namespace()
        _return_to(home)
        _ip(
            f"link add world address {_GATEWAY_MAC} type veth peer name gateway address {_WORLD_MAC} "
            f"netns /proc/self/fd/{self._namespace}",
            *_link("world", at.GATEWAY_SIDE, at.GATEWAY_SIDE_V6, at.WORLD_SIDE_V6, _WORLD_MAC),
            *(
                f"route add {target} via {at.WORLD_SIDE_V6 if ':' in target else at.WORLD_SIDE}"
                for target in (*at.PUBLIC_NETWORKS, *_FORBIDDEN)
            ),
            pass_fds=[self._namespace],
        )
        with self.inside():
            _ip(
                "link set lo up",
                *_link("gateway", at.WORLD_SIDE, at.WORLD_SIDE_V6, at.GATEWAY_SIDE_V6, _GATEWAY_MAC),
                *(f"route add local {network} dev lo" for network in (*at.PUBLIC_NETWORKS, *_FORBIDDEN)),
                f"route add blackhole {at.SILENT} table local",
            )

    @contextlib.contextmanager
    def inside(self):
        """Sockets, threads and processes that this thread makes in the block belong to the world."""
        home = _current_namespace()
        os.setns(self._namespace, os.CLONE_NEWNET)
        try:
            yield
        finally:
            _return_to(home)

    def listen(self, address, port=0, kind=socket.SOCK_STREAM):
        """A socket bound in the world, and listening if it is TCP."""
        with self.inside():
            sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)  # IPv6 does not count a local route as an address
        sock.bind((address, port))
        if kind == socket.SOCK_STREAM:
            sock.listen(1024)
        return sock

    def start(self, argv, **options):
        """Run a program in the world. Takes and returns what `subprocess.Popen` does."""
        with self.inside():
            return subprocess.Popen(argv, **options)


def _has_routes():
    with open("/proc/thread-self/net/route") as table:
        return len(table.readlines()) > 1


def _current_namespace():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _return_to(namespace):
    os.setns(namespace, os.CLONE_NEWNET)
    os.close(namespace)


def _link(device, own, own_v6, peer_v6, peer_mac):
    # IPv6 would spend its first second on duplicate detection and neighbour discovery.
    return (
        f"address add {own}/24 dev {device}",
        f"address add {own_v6}/64 dev {device} nodad",
        f"link set {device} up",
        f"neighbour add {peer_v6} lladdr {peer_mac} dev {device}",
    )


def _ip(*commands, pass_fds=()):
    script = "\n".join(commands) + "\n"
    subprocess.run(
        [find_program("ip"), "-batch", "-"], input=script, text=True, check=True, pass_fds=pass_fds
    )
