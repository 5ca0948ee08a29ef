"""The works that load a server. Each takes a class from `bench.programs`, and is an entrant's `ready`.

The measure is the CPU time of the server's process tree for each unit; the clients' and the origin's is not
counted. A server first shows that it refuses an unlisted name, and gets a short load that is not measured.
"""

import contextlib
import resource
import time
from concurrent.futures import ThreadPoolExecutor

from bench import dns_client, processes
from bench.model import Failed, Sample
from bench.programs.nginx import LARGE, SMALL
from bench.stage import INSPECTED, TUNNELLED, UNLISTED
from bench.web_client import Route, check_refused
from outgate.base.errors import OutgateError
from tests.lab import addresses

CLIENTS, BULK_CLIENTS = 16, 4
_WARM_UP = 0.3  # seconds
_MICROSECONDS = 1e6
_SPARE_DESCRIPTORS = 1000


@contextlib.contextmanager
def new_tunnels(program, stage, settings):
    with _proxy(program, stage) as server:
        yield _new_connections(server, _tunnel(server, stage), settings)


@contextlib.contextmanager
def new_inspected(program, stage, settings):
    with _proxy(program, stage) as server:
        yield _new_connections(server, _inspection(server), settings)


@contextlib.contextmanager
def bulk(program, stage, settings):
    with _proxy(program, stage) as server:
        per_gib = (1 << 30) / LARGE.size
        yield _requests(server, _tunnel(server, stage), settings, LARGE, BULK_CLIENTS, per_gib)


@contextlib.contextmanager
def kept_alive(program, stage, settings):
    with _proxy(program, stage) as server:
        yield _requests(server, _inspection(server), settings, SMALL, CLIENTS, _MICROSECONDS)


@contextlib.contextmanager
def idle_tunnels(program, stage, settings):
    needed = 2 * settings.tunnels + _SPARE_DESCRIPTORS
    if resource.getrlimit(resource.RLIMIT_NOFILE)[0] < needed:
        raise OutgateError(f"Idle tunnels need {needed} descriptors; raise `ulimit -Hn` or lower --tunnels.")

    def turn():
        # Each turn gets a new process, because one that has held tunnels before would reuse their memory.
        with _proxy(program, stage) as server, contextlib.ExitStack() as held:
            # Two sessions are needed, since one gets only half of the connections that a gateway has
            # descriptors for.
            route, other = _tunnel(server, stage), _tunnel(server, stage, server.new_token())
            _repeat([lambda: _visit(route), lambda: _visit(other)] * (CLIENTS // 2), _WARM_UP)
            processes.settled_cpu_seconds(server.pid)
            before = processes.resident_bytes(server.pid)
            half = settings.tunnels // 2
            sockets = _hold(route, settings.tunnels - half, held) + _hold(other, half, held)
            processes.settled_cpu_seconds(server.pid)
            grown = processes.resident_bytes(server.pid) - before
            _each(lambda sock: route.get(sock, SMALL), sockets)  # none was dropped to save memory
        return Sample((grown / 1024 / settings.tunnels,))

    yield turn


@contextlib.contextmanager
def cached_answers(program, stage, settings):
    def load(seconds):
        latencies = dns_client.ask(server.dns_port, INSPECTED, addresses.ORIGIN, seconds)
        server.tally.queries += len(latencies)
        return latencies

    def turn():
        asked_upstream = len(stage.dns.queries)
        latencies, elapsed, cpu = _measure(server, lambda: load(settings.seconds))
        if len(stage.dns.queries) != asked_upstream:
            raise Failed("not every answer came from the cache")
        return Sample((len(latencies) / elapsed, _MICROSECONDS * cpu / len(latencies)), latencies)

    with program.serving(stage) as server:
        dns_client.check_rcode(server.dns_port, UNLISTED, "NXDOMAIN")
        dns_client.check_rcode(server.dns_port, INSPECTED, "NOERROR")
        server.tally.queries += 1
        load(_WARM_UP)
        yield turn


@contextlib.contextmanager
def _proxy(program, stage):
    with program.serving(stage) as server:
        if server.has_allowlist:
            check_refused(server.tunnel_port, UNLISTED)
        yield server


def _tunnel(server, stage, token=None):
    return Route(server.tunnel_port, TUNNELLED, stage.ca.path, server.tally, inspected=False, token=token)


def _inspection(server):
    return Route(server.inspect_port, INSPECTED, server.ca_path, server.tally, inspected=True)


def _new_connections(server, route, settings):
    def turn(seconds=settings.seconds):
        return _cpu_per_unit(server, [lambda: _visit(route)] * CLIENTS, seconds, _MICROSECONDS)

    turn(_WARM_UP)
    return turn


def _requests(server, route, settings, page, clients, scale):
    def turn(seconds=settings.seconds):
        with contextlib.ExitStack() as held:
            units = [lambda sock=sock: route.get(sock, page) for sock in _hold(route, clients, held)]
            sample = _cpu_per_unit(server, units, seconds, scale)
        processes.settled_cpu_seconds(server.pid)  # or its closing would run into the next program's turn
        return sample

    turn(_WARM_UP)
    return turn


def _visit(route):
    with route.open() as sock:
        route.get(sock, SMALL)


def _hold(route, count, held):
    """Open connections that have each made a request, so that the origin's side is set up too."""

    def one(_):
        sock = held.enter_context(route.open())
        route.get(sock, SMALL)
        return sock

    return _each(one, range(count))


def _cpu_per_unit(server, units, seconds, scale):
    latencies, _, cpu = _measure(server, lambda: _repeat(units, seconds))
    return Sample((scale * cpu / len(latencies),), latencies)


def _measure(server, load):
    before = processes.settled_cpu_seconds(server.pid)
    began = time.perf_counter()
    latencies = load()
    elapsed = time.perf_counter() - began
    return latencies, elapsed, processes.settled_cpu_seconds(server.pid) - before


def _repeat(units, seconds):
    """Run each of `units` in its own client until the time is up, at least once. Return the latencies."""
    end = time.perf_counter() + seconds

    def client(unit):
        latencies = []
        while (began := time.perf_counter()) < end or not latencies:
            unit()
            latencies.append(time.perf_counter() - began)
        return latencies

    return [latency for latencies in _each(client, units) for latency in latencies]


def _each(function, items):
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(function, items))
