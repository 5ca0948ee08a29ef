"""The stack of what a gateway has started, which is closed in the reverse order."""

from collections.abc import Coroutine
from contextlib import AsyncExitStack
from typing import Any

from outgate.base.watchdog import essential_task


class Stack(AsyncExitStack[Any]):
    def background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a loop until the stack is closed. If it fails, the gateway stops."""
        name = getattr(work, "__qualname__", "")
        self.callback(essential_task(f"The background loop {name}", work).cancel)
