"""What is done once for all workers: reading the policies, binding, and giving up the capabilities."""

import gc
import sys
from contextlib import closing

from outgate.capabilities import drop_capabilities
from outgate.errors import OutgateError
from outgate.settings import Settings
from outgate.wiring.listeners import Listeners
from outgate.wiring.policies import Policies
from outgate.workers.board import Board
from outgate.workers.life import Manner
from outgate.workers.parent import Parent
from outgate.workers.worker import Inheritance


def run_workers(settings: Settings, policies: Policies, manner: Manner, workers: int) -> None:
    if sys.platform != "linux":
        raise OutgateError("More than one worker needs Linux; leave out --workers.")
    with closing(Listeners(settings)) as listeners:
        drop_capabilities()
        with closing(listeners.registration()) as entry:
            entry.reserve()
            gc.freeze()  # a collection would copy the pages that the workers share
            Parent(Inheritance(settings, policies, listeners, entry, Board(workers)), manner, workers).run()
