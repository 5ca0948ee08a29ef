"""Runs targets under atheris, one after another. Exits with 1 if any breaks a promise."""

import argparse
import os
import re
import sys
import traceback
from pathlib import Path

from tests.fuzz.findings import FINDINGS
from tests.fuzz.mutating import mutator
from tests.fuzz.target import targets

_LONGEST_INPUT = 8192
_HANG_SECONDS = 20


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the targets to run (default: all)")
    parser.add_argument("--seconds", type=int, default=60, help="for each target (default: 60)")
    parser.add_argument(
        "--directory", type=Path, default=Path(".fuzz_cache"), help="for corpora and findings"
    )
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be 1 or more")
    try:
        import atheris
    except ImportError:
        parser.error("atheris is missing; run this with `uv run --group fuzz`")
    with atheris.instrument_imports(include=["outgate"], enable_loader_override=False):
        known = targets()
        if unknown := [name for name in options.names if name not in known]:
            parser.error(f"there is no target {unknown[0]}; choose from {', '.join(known)}")
        passed = [
            _run(atheris, name, known[name], options.directory / name, options.seconds)
            for name in options.names or known
        ]
    return 0 if all(passed) else 1


def _run(atheris, name, target, directory, seconds):
    _prepare(directory, [*target.seeds, *FINDINGS.get(name, {}).values()], target.words)
    check = _keeping_failures(target.check, directory / "found")
    for seed in target.seeds:  # instrumenting what they import is slow, and must not use up the time
        check(seed)
    if not (child := os.fork()):  # libFuzzer never returns
        os.dup2(os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 2)
        flags = {
            "max_total_time": seconds,
            "max_len": _LONGEST_INPUT,
            "timeout": _HANG_SECONDS,
            "dict": directory / "words",
            "artifact_prefix": f"{directory}/found/",
            "print_final_stats": 1,
            "len_control": 20,
        }
        arguments = [name, str(directory / "corpus"), *(f"-{key}={value}" for key, value in flags.items())]
        mutate = mutator(target, lambda *given: atheris.Mutate(*given))  # Fuzz() replaces that function
        atheris.Setup(arguments, check, custom_mutator=mutate)
        atheris.Fuzz()
    status = os.waitpid(child, 0)[1]
    runs = re.findall(r"number_of_executed_units: (\d+)", (directory / "log").read_text(errors="replace"))
    found = sorted(path for path in (directory / "found").iterdir() if path.suffix != ".txt")
    print(f"{name:16} {int(runs[-1]) if runs else 0:>10,} executions, {len(found)} found", flush=True)
    for path in found:
        print(f"  {path}: {path.read_bytes()!r:.300}", flush=True)
    if status:
        print(f"  it ended early; see {directory / 'log'}", flush=True)
    return not (found or status)


def _prepare(directory, seeds, words):
    for part in ("corpus", "found"):
        (directory / part).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (directory / "corpus" / f"seed-{number}").write_bytes(seed)
    for path in (directory / "found").iterdir():  # tried again, and so found again unless it is mended
        if path.suffix == ".txt":
            path.unlink()
        else:
            path.replace(directory / "corpus" / path.name)
    spelled = ("".join(f"\\x{byte:02x}" for byte in word) for word in (b"\n", *words))
    (directory / "words").write_text("".join(f'"{word}"\n' for word in spelled))


def _keeping_failures(check, found):
    """Goes on after a failure, and keeps the shortest input for each place that raises."""
    shortest = {}

    def attempt(data):
        try:
            check(data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
            if len(data) < shortest.get(place, sys.maxsize):
                shortest[place] = len(data)
                (found / place).write_bytes(data)
                (found / f"{place}.txt").write_text(traceback.format_exc(), errors="backslashreplace")

    return attempt


if __name__ == "__main__":
    sys.exit(main())
