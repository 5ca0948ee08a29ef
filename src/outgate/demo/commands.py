"""Runs the same commands that a user would, as child processes that end with the demo.

They inherit no `OUTGATE_*` or proxy variable, so the caller's settings cannot send them beyond loopback.
"""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from typing import IO, NoReturn

from outgate.base.errors import OutgateError
from outgate.base.gateway_registry import RunningGateway, running_gateways
from outgate.base.state_dir import StateDir
from outgate.runtime.trial_run import DEMO_GATEWAY, OUTGATE, clean_environment

_TIMEOUT_SECONDS = 90


class DemoFailed(OutgateError):
    exit_status = 1


class Serve:
    """A running `outgate serve`."""

    def __init__(self, process: subprocess.Popen[bytes], output: IO[str], state: StateDir) -> None:
        self._process = process
        self._output = output
        self._state = state

    def ready(self) -> RunningGateway:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            for gateway in running_gateways(self._state):
                if gateway.pid == self._process.pid:
                    return gateway
            time.sleep(0.02)
        raise DemoFailed(f"A temporary gateway did not start. It said: {self._printed()}")

    def wait(self) -> NoReturn:
        """Wait for an interrupt. It is an error if the gateway ends by itself."""
        self._process.wait()
        raise DemoFailed(f"The demo's gateway stopped. It said: {self._printed()}")

    def stop(self) -> list[str]:
        """Drain the gateway, and return all that it printed."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_TIMEOUT_SECONDS)
        if self._process.returncode != 0:
            raise DemoFailed(f"The demo's gateway did not stop cleanly. It said: {self._printed()}")
        return self._printed().splitlines()

    def _printed(self) -> str:
        self._output.seek(0)
        return self._output.read().strip() or "nothing."


@contextlib.contextmanager
def serving(state: StateDir, *options: str, ports: Sequence[int] | None = None) -> Iterator[Serve]:
    """Run a gateway. With `ports` it may dial only those, on 127.0.0.1, and ignores the system config."""
    serve = (*OUTGATE, "serve") if ports is None else (*DEMO_GATEWAY, ",".join(map(str, ports)))
    with (
        tempfile.TemporaryFile("a+", errors="replace") as output,
        subprocess.Popen(
            [*serve, *options],
            env=_environment(state),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        try:
            yield Serve(process, output, state)
        finally:
            process.kill()


def output_of(state: StateDir, *arguments: str) -> list[str]:
    done = subprocess.run([*OUTGATE, *arguments], env=_environment(state), capture_output=True, text=True)
    if done.returncode != 0:
        raise DemoFailed(f"`outgate {' '.join(arguments)}` failed in the demo: {done.stderr.strip()}")
    return done.stdout.splitlines()


def _environment(state: StateDir) -> dict[str, str]:
    return {**clean_environment(), "OUTGATE_STATE_DIR": str(state.path)}
