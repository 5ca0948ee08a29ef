"""Mixed traffic and faults. Exits 1 unless memory and descriptors are flat and the journal is whole."""

import argparse
import sys

from outgate.base.units import parse_duration
from tests.lab.seal import NoNamespaces, seal


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
    parser.add_argument(
        "--time", type=parse_duration, default="10m", help="how long to send traffic (default: 10m)"
    )
    parser.add_argument("--rate", type=float, default=20, help="turns a second of each work (default: 20)")
    parser.add_argument(
        "--seed", type=int, default=1, help="the random seed for sizes, names and the order of faults"
    )
    options = parser.parse_args()
    if not (options.time > 0 and options.rate > 0):
        parser.error("--time and --rate must be above zero")
    try:
        seal()
    except NoNamespaces as cause:
        sys.exit(f"The soak needs the lab: {cause}.")

    from bench.soak.rounds import soak  # it starts threads, which must come after the seal

    problems = soak(options.time, options.rate, options.seed)
    print(*problems or ["Passed."], sep="\n")
    sys.exit(bool(problems))


main()
