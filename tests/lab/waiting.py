"""Tests wait on conditions, never for a length of time. The deadline only ends a test that has failed."""

import time

DEADLINE = 30


def wait_for(condition, what, seconds=DEADLINE):
    """Poll until `condition()` is true, and return it. `what` is text, or a function that gives it."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"Waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(0.01)
    return value
