"""A clock that a test sets for one gateway, through libfaketime. OpenSSL and the event loop read it too."""

from pathlib import Path


class Clock:
    def __init__(self, directory, *, steady):
        """With `steady` the monotonic clock moves too, so a step is time that passes, and limits run out."""
        self._file = directory / "clock"
        self._offset = 0
        self.step(0)
        self.env = {
            "LD_PRELOAD": str(next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))),
            "FAKETIME_TIMESTAMP_FILE": str(self._file),
            "FAKETIME_NO_CACHE": "1",
            "FAKETIME_DISABLE_SHM": "1",
            "FAKETIME_DONT_FAKE_MONOTONIC": "0" if steady else "1",
            "FAKETIME_FORCE_MONOTONIC_FIX": "0",
            "NO_FAKE_STAT": "1",
        }

    def step(self, seconds):
        self._offset += seconds
        draft = self._file.with_suffix(".new")
        draft.write_text(f"{self._offset:+d}\n")
        draft.rename(self._file)
