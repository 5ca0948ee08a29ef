"""A secret that a program prints. The program gets no shell, no terminal and few of the gateway's variables.

It starts in /, since the gateway's working directory may be a cell's workspace. Its stderr is dropped,
because it may hold the value.
"""

import os
import signal
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from outgate.secrets.sources import MAX_BYTES, Footprint, Source, Value, text_of
from outgate.secrets.sources.errors import SourceFailed
from outgate.secrets.sources.local import variable

if TYPE_CHECKING:
    from outgate.secrets.sources.web import Web

_ALWAYS_PASSED = (
    *("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TMPDIR", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_CACHE_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS"),
)


@dataclass(frozen=True)
class Command(Source):
    argv: tuple[str, ...] = field(repr=False)  # the program's path is absolute
    pass_env: tuple[str, ...] = ()

    @property
    def footprint(self) -> Footprint:
        """Treat each file among the arguments as either a script or a file that holds the value."""
        named = [Path(word) for word in self.argv if os.path.isabs(word) and os.path.isfile(word)]
        return Footprint(
            passed=tuple(name for name in self.pass_env if name not in _ALWAYS_PASSED),
            files=tuple(path for path in named if not os.access(path, os.X_OK)),
            trusted=(Path(self.argv[0]), *named),
        )

    async def fetch(self, web: "Web") -> Value:
        import asyncio

        env = {
            name: text for name in (*_ALWAYS_PASSED, *self.pass_env) if (text := variable(name)) is not None
        }
        try:
            process = await asyncio.create_subprocess_exec(
                *self.argv,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,
                env=env,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            raise SourceFailed(
                f"its command cannot be started ({error.strerror}); check the program"
            ) from None
        assert process.stdout is not None
        try:
            printed = b""
            while part := await process.stdout.read(MAX_BYTES):
                if len(printed := printed + part) > MAX_BYTES:
                    raise SourceFailed("its command prints over 64 KiB; it should print only the value")
            status = await process.wait()
        except BaseException:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            process._transport.close()  # type: ignore[attr-defined]  # a child may have left the group
            with suppress(TimeoutError):
                await asyncio.wait_for(process.wait(), 1)
            raise
        if status:
            raise SourceFailed(f"its command ended with status {status}; run it yourself to see why")
        return Value(text_of(printed, "its command's output"))
