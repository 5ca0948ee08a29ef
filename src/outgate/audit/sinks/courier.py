"""The courier: a gateway's child process, which delivers the journal with a thread for each sink.

Its stdin is a socket to the gateway. Over it come its `Orders`, and later one byte that means "deliver the
rest and end"; back goes a line of numbers every second. If the socket closes, the gateway is dead, and the
courier ends at once.
"""

import json
import os
import pickle
import signal
import socket
import threading
import time
from contextlib import suppress
from typing import BinaryIO

from outgate.audit.sinks.delivery import Delivery
from outgate.audit.sinks.orders import Numbers, Orders
from outgate.audit.sinks.states import sink_states
from outgate.audit.terminal import printable
from outgate.errors import OutgateError

_NUMBERS_SECONDS = 1
_IDLE_SHARE = 20  # a long backlog is measured less often


def main() -> None:
    # A service manager signals the whole group, but the gateway's last events are still to come.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    link = socket.socket(fileno=0)
    heard = link.makefile("rb")
    try:
        orders: Orders = pickle.load(heard)  # only the parent has the other end
    except (EOFError, OSError, pickle.UnpicklingError):
        os._exit(1)
    threading.excepthook = _end_with_thread
    stop = threading.Event()
    threading.Thread(target=_listen, args=(heard, stop), daemon=True).start()
    if orders.serving:
        threading.Thread(target=_tell_numbers, args=(link, orders), daemon=True).start()
    say = _say if orders.serving else lambda _: None
    deliveries = [Delivery(orders.state, sink, orders.stream, stop, say) for sink in orders.sinks]
    threads = [threading.Thread(target=delivery.run) for delivery in deliveries]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    os._exit(0)


def _end_with_thread(failure: threading.ExceptHookArgs) -> None:
    """End the process, so that the gateway starts another. The error's text might hold a sink's secret."""
    _say(f"A thread that feeds the sinks failed with {failure.exc_type.__name__}.")
    os._exit(1)


def _listen(heard: BinaryIO, stop: threading.Event) -> None:
    with suppress(OSError):
        while heard.read(1):
            stop.set()
    os._exit(1)


def _tell_numbers(link: socket.socket, orders: Orders) -> None:
    while True:
        began = time.monotonic()
        with suppress(OSError, OutgateError):
            numbers = {
                one.name: Numbers(
                    one.up, one.lag_events, one.lag_seconds, one.delivered, one.dead_letters, one.failures
                )
                for one in sink_states(orders.state, [sink.name for sink in orders.sinks])
            }
            link.sendall(json.dumps(numbers).encode() + b"\n")
        time.sleep(max(_NUMBERS_SECONDS, _IDLE_SHARE * (time.monotonic() - began)))


def _say(text: str) -> None:
    with suppress(OSError):  # a server's words must not steer the operator's terminal
        os.write(2, f"outgate: {printable(text)}\n".encode(errors="backslashreplace"))


if __name__ == "__main__":
    main()
