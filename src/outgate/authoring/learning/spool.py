"""Spools counted items to a temporary file, for several passes over more than fits in memory."""

import pickle
import tempfile
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import IO

from outgate.base.errors import OutgateError

BATCH = 5000


class Spool[T: Hashable]:
    def __init__(self) -> None:
        self._batch: Counter[T] = Counter()
        self._file: IO[bytes] | None = None  # has no name, so nobody else can put a pickle in it
        self._written = 0

    def add(self, item: T, count: int) -> None:
        self._batch[item] += count
        if len(self._batch) < BATCH:
            return
        try:
            self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            pickle.dump(self._batch, self._file)
        except OSError as error:
            raise OutgateError(
                f"A temporary file cannot be written ({error.strerror}); set TMPDIR, or give --since."
            ) from None
        self._batch, self._written = Counter(), self._written + 1

    def __iter__(self) -> Iterator[tuple[T, int]]:
        """Iterate after the last `add`, with one iterator at a time. An item may appear more than once."""
        if self._file is not None:
            with open(self._file.fileno(), "rb", closefd=False) as file:
                file.seek(0)
                for _ in range(self._written):
                    yield from pickle.load(file).items()
        yield from self._batch.items()

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
