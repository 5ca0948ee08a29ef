"""The leak guard alone, in this process: `python -m bench.leaks cost`, and `alarms DIRECTORY...`."""

import json
import random
import time
from collections import Counter
from pathlib import Path
from urllib.parse import quote_plus

import typer

from outgate.proxy.http.body_relay import PIECE
from outgate.proxy.steps.leak_readers import BodyReader
from outgate.secrets.leaks.guard import LeakGuard

_HEAD = (
    b"GET\0/v1/items?page=2\0Host\0api.example.com\0User-Agent\0curl/8.5.0\0Accept\0*/*" + b"\0X-Id\0abc" * 20
)
_LARGEST_FILE = 1 << 20

app = typer.Typer(add_completion=False)
chance = random.Random(1)


def _guard(secrets):
    guard = LeakGuard()
    for number in range(secrets):
        guard.add(f"KEY{number}", f"key_{chance.randbytes(20).hex()}")
    return guard


def _search(guard, body):
    """What the guard finds in a body that arrives in pieces."""
    found = set()

    def new_search():
        stream = guard.stream()
        return lambda data: found.update(stream.feed(data))

    reader = BodyReader((), new_search)
    for at in range(0, len(body), PIECE):
        for _ in reader.read(body[at : at + PIECE]):
            pass
    return found


def _cpu(work, *arguments, times=1):
    began = time.thread_time()
    for _ in range(times):
        work(*arguments)
    return (time.thread_time() - began) / times


def _texts(directory):
    for path in sorted(directory.rglob("*")):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= _LARGEST_FILE:
            data = path.read_bytes()
            if data and b"\0" not in data:
                yield path, data.decode(errors="replace")


@app.command()
def cost():
    """CPU time for a request's head and for three kinds of body, by the number of secrets."""
    source = "".join(text for _, text in _texts(Path(__file__).parents[1] / "src"))
    bodies = {
        "binary": chance.randbytes(8 << 20),
        "a prompt in JSON": json.dumps(source).encode(),
        "a form": quote_plus(source).encode(),
    }
    print(f"| secrets | compiling, ms | a head, µs | {' | '.join(f'{name}, MB/s' for name in bodies)} |")
    print("|---" * (3 + len(bodies)) + "|")
    for secrets in (0, 1, 10, 1000):
        guard = _guard(secrets)
        figures = [_cpu(guard.search, _HEAD) * 1e3, _cpu(guard.search, _HEAD, times=10_000) * 1e6]
        figures += [len(body) / _cpu(_search, guard, body, times=3) / 1e6 for body in bodies.values()]
        print(f"| {secrets} | {' | '.join(f'{figure:,.1f}' for figure in figures)} |")


@app.command()
def alarms(directories: list[Path], show: bool = False):
    """Send each text file as a model's prompt past a guard of 100 secrets, and count those with an alarm."""
    guard = _guard(100)
    print("| tree | files | MB | with a known value | with a token format |\n|---|---|---|---|---|")
    for directory in directories:
        files, size, known, patterns, formats = 0, 0, 0, 0, Counter()
        for path, text in _texts(directory):
            prompt = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
            found = _search(guard, prompt)
            files, size = files + 1, size + len(prompt)
            known += any(leak.known for leak in found)
            patterns += any(not leak.known for leak in found)
            formats.update(leak.name for leak in found)
            if found and show:
                typer.echo(f"{path}: {', '.join(leak.name for leak in found)}", err=True)
        kinds = ", ".join(f"{name} {count}" for name, count in formats.most_common())
        print(f"| {directory} | {files:,} | {size / 1e6:.0f} | {known} | {patterns} {kinds} |")


if __name__ == "__main__":
    app()
