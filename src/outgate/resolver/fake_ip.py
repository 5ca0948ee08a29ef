"""Fake IP addresses that stand for names inside one cell. They mean nothing anywhere else.

Addresses are assigned round-robin, and at most half are in use. So the address of an evicted name stands for
nothing until it is assigned again. A connection is always decided on the name that its address stands for at
that time.
"""

from collections import OrderedDict
from ipaddress import IPv4Address, IPv4Network

from outgate.policy.hosts import Host

TTL = 10  # seconds
MAX_NAMES = 16_384


class Pool:
    def __init__(self, network: IPv4Network) -> None:
        self.network = network
        self._size = network.num_addresses - 2  # excludes the network and broadcast addresses
        self._capacity = min(self._size // 2, MAX_NAMES)
        if self._capacity < 1:
            raise ValueError(f"{network} is too small for a pool")
        self._addresses: OrderedDict[Host, IPv4Address] = OrderedDict()  # least recently used first
        self._names: dict[IPv4Address, Host] = {}
        self._last_assigned = 0

    def address_of(self, name: Host) -> IPv4Address:
        if name not in self._addresses:
            address = self._next_free()
            if len(self._addresses) >= self._capacity:
                del self._names[self._addresses.popitem(last=False)[1]]
            self._addresses[name], self._names[address] = address, name
        self._addresses.move_to_end(name)
        return self._addresses[name]

    def name_at(self, address: IPv4Address) -> Host | None:
        """Return the name that an address stands for.

        This counts as a use, since some clients keep an address far beyond its TTL.
        """
        if (name := self._names.get(address)) is not None:
            self._addresses.move_to_end(name)
        return name

    def _next_free(self) -> IPv4Address:
        while True:
            self._last_assigned = self._last_assigned % self._size + 1
            if (address := self.network[self._last_assigned]) not in self._names:
                return address
