"""Removes each guard in turn from a copy of the tree. Exits with 1 unless a test notices every removal."""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from tests.guards import verdicts
from tests.guards.copy import Copy
from tests.guards.guard import guards
from tests.lab import seal


def main():
    parser = argparse.ArgumentParser("python -m tests.guards", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the guards to remove (default: all)")
    parser.add_argument("--list", action="store_true", help="only list them, with their tests")
    parser.add_argument("--verbose", action="store_true", help="show what pytest prints")
    options = parser.parse_args()
    table = guards()
    if unknown := [name for name in options.names if name not in table]:
        parser.error(f"there is no guard {unknown[0]!r}; see --list")
    chosen = [table[name] for name in dict.fromkeys(options.names or table)]
    if options.list:
        print(*(f"{guard.name:<28} {guard.test}" for guard in chosen), sep="\n")
        return 0
    try:
        seal.seal()  # pytest alone would go on without one
    except seal.NoNamespaces as cause:
        parser.error(f"guards are removed only inside the lab's seal, and {cause}")
    noticed = 0
    for guard, complaint, failure in _trials(chosen, options.verbose):
        print(f"{guard.name:<28} {complaint or f'noticed: {failure}'}", flush=True)
        noticed += complaint is None
    print(f"{noticed} of {len(chosen)} removals were noticed.")
    return int(noticed < len(chosen))


def _trials(chosen, verbose):
    copy = Copy(seal.REPOSITORY, Path(tempfile.gettempdir()))  # the seal's reaper removes it

    def run(*arguments):
        phases, printed = copy.pytest(*arguments)
        if verbose or not phases:
            print(printed, flush=True)
        return phases

    faults = {guard: guard.fault(copy.tree) for guard in chosen}
    nodes = sorted({guard.node for guard in chosen if not faults[guard]})
    control = run(*nodes) if nodes else []
    for guard in chosen:
        if complaint := faults[guard] or verdicts.with_guard(guard, control):
            yield guard, complaint, None
            continue
        with copy.without(guard):
            phases = run("--exitfirst", guard.node)
        errors = re.findall(r"(?m)^E +(.{1,100})", "".join(phase["text"] for phase in phases))
        yield guard, verdicts.without_guard(phases), errors[0] if errors else "it failed"


if __name__ == "__main__":
    sys.exit(main())
