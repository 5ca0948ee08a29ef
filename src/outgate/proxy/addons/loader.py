"""Loads mitmproxy addons from their source, and calls their hooks. It runs in the addons' process.

mitmproxy's own addon manager logs a hook's exception and carries on, which for a check would mean failing
open. Here the first exception ends the chain and becomes a denial.
"""

import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

from mitmproxy import exceptions, hooks, options
from mitmproxy.addonmanager import Loader, traverse
from mitmproxy.master import Master

from outgate.proxy.addons.files import AddonFile

HOOKS = (
    *("load", "configure", "running"),
    *("requestheaders", "request", "responseheaders", "response", "error"),
    "done",
)
# mitmproxy has dropped these, and only warns of an addon that has them.
_FORMER_HOOKS = ("clientconnect", "clientdisconnect", "serverconnect", "serverdisconnect")


class AddonError(Exception):
    """Its text is a whole sentence for the operator."""


@dataclass(frozen=True)
class _Hook:
    path: str
    function: Callable[..., Any]


class _Master(Master):
    """What addons find in `ctx.master`. It has mitmproxy's core options, and none of its built-in addons."""

    def shutdown(self) -> None:
        raise RuntimeError("an addon cannot shut the gateway down")


class Addons:
    def __init__(self) -> None:
        self._master = _Master(options.Options())
        self._hooks: dict[str, list[_Hook]] = {}

    @property
    def hook_names(self) -> frozenset[str]:
        return frozenset(self._hooks)

    async def start(self, files: tuple[AddonFile, ...], settings: tuple[tuple[str, str], ...]) -> None:
        """Load the files in order, set the options that they declare, and run `configure` and `running`."""
        built_in = self._option_names()
        for number, file in enumerate(files):
            await self._load(file, number)
        self._set_options(settings, self._option_names() - built_in)
        await self.run("configure", self._option_names())
        await self.run("running")

    async def run(self, name: str, *arguments: object, until: Callable[[], bool] = bool) -> None:
        """Call one hook of each addon, in order, and stop early once `until` holds. Raises AddonError."""
        for hook in self._hooks.get(name, ()):
            if not await _call(hook, name, *arguments) or until():
                return

    async def _load(self, file: AddonFile, number: int) -> None:
        found = 0
        for addon in _addons_in(file, _execute(file, number)):  # `load` may add to an addon's `addons`
            for name, function in _hooks_of(addon, file.path):
                found += 1
                self._hooks.setdefault(name, []).append(hook := _Hook(file.path, function))
                if name == "load":
                    await _call(hook, name, Loader(self._master))  # type: ignore[no-untyped-call]
            self._master.addons.lookup[getattr(addon, "name", type(addon).__name__.lower())] = addon
        if not found:
            raise AddonError(
                f"The addon {file.path} has no hook, so it would do nothing; define one such as "
                "`def request(flow):`, or list objects that have hooks in `addons = [...]`."
            )

    def _option_names(self) -> set[str]:
        return set(self._master.options.keys())  # type: ignore[no-untyped-call]

    def _set_options(self, settings: tuple[tuple[str, str], ...], declared: set[str]) -> None:
        if unknown := [name for name, _ in settings if name not in declared]:
            known = f"use one of {', '.join(sorted(declared))}" if declared else "they declare none"
            raise AddonError(f"No addon declares the option {unknown[0]!r}; {known}.")
        try:
            self._master.options.set(*(f"{name}={value}" for name, value in settings))
        except (exceptions.OptionsError, TypeError) as error:
            raise AddonError(f"An addon's option cannot be set ({error}); correct its value.") from None


def _execute(file: AddonFile, number: int) -> ModuleType:
    """Run the source that the gateway read.

    Its directory is not put on `sys.path`, and no cached bytecode is used: a cell may be able to write both.
    """
    module = ModuleType(f"__mitmproxy_script_{number}__{Path(file.path).stem}")
    module.__file__ = file.path
    sys.modules[module.__name__] = module
    try:
        code = compile(file.source, file.path, "exec", dont_inherit=True)
        lines = decode_source(file.source).splitlines(keepends=True)
        linecache.cache[file.path] = len(file.source), None, lines, file.path
        exec(code, vars(module))
    except (Exception, SystemExit) as error:
        fix = "correct the file"
        if isinstance(error, ModuleNotFoundError):
            fix = "install that module where Outgate is installed, or name its directory in PYTHONPATH"
        raise AddonError(
            f"The addon {file.path} cannot be loaded{_cause(error, file.path)}; {fix}."
        ) from None
    return module


def _addons_in(file: AddonFile, module: ModuleType) -> Iterator[Any]:
    try:
        for addon in traverse([module]):  # type: ignore[no-untyped-call]
            if isinstance(addon, type):
                raise AddonError(f"The addon {file.path} lists a class; write `{addon.__name__}()`.")
            yield addon
    except (TypeError, RecursionError):
        raise AddonError(f"`addons` in {file.path} is not a list; write `addons = [MyAddon()]`.") from None


def _hooks_of(addon: object, path: str) -> Iterator[tuple[str, Callable[..., Any]]]:
    for name in dict.fromkeys((*HOOKS, *hooks.all_hooks, *_FORMER_HOOKS)):
        function = getattr(addon, name, None)
        if function is None or isinstance(function, ModuleType):
            continue
        if name not in HOOKS:
            if not callable(function):
                continue
            raise AddonError(
                f"The addon {path} has the hook `{name}`, which Outgate does not run; remove it, or run the "
                f"addon in mitmdump. Outgate runs {', '.join(HOOKS)}."
            )
        if not callable(function):
            raise AddonError(f"`{name}` in {path} is a hook's name, but is not a function; rename it.")
        yield name, function


async def _call(hook: _Hook, name: str, *arguments: object) -> bool:
    """Return whether the later addons' hooks are to run."""
    try:
        if inspect.isawaitable(result := hook.function(*arguments)):
            await result
    except exceptions.AddonHalt:
        return False
    except (Exception, SystemExit) as error:
        raise AddonError(f"The addon {hook.path} failed in `{name}`{_cause(error, hook.path)}.") from None
    return True


def _cause(error: BaseException, path: str) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
    place = f" at line {lines[-1]}" if lines else ""
    return f"{place} ({type(error).__name__}: {error})"
