"""`outgate policy test` runs the tests in a policy."""

import json
import sys
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from outgate.cli.options import AssumePublicOption, BaselineOption, JsonOption

if TYPE_CHECKING:
    from outgate.authoring.policy_tests import Result

EXAMPLE = "Example: outgate policy test policy.yaml"


def command(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The policy files.")],
    strict: Annotated[
        bool, typer.Option("--strict", help="Also fail where a policy's rules override a preset's test.")
    ] = False,
    baseline: BaselineOption = None,
    assume_public: AssumePublicOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the tests of a policy and its includes, offline. Exits 1 if one fails, or if there are none."""
    from outgate.authoring.policy_tests import Status, run_tests
    from outgate.base.text import printable
    from outgate.policy.address_guard import Guard, parse_networks
    from outgate.policy.baselines import enforced_baselines
    from outgate.policy.loader import load_policy

    guard = Guard(parse_networks(assume_public, "--assume-public"))
    baselines = enforced_baselines(baseline)
    runs = {file: run_tests(load_policy(file), guard, baselines) for file in files}
    counts = Counter(result.status for results in runs.values() for result in results)
    ok = all(runs.values()) and not counts[Status.FAILED] and not (strict and counts[Status.OVERRIDDEN])
    for file, results in runs.items():
        if not results:
            fix = 'add some under `tests:`, like {url: "https://example.com/", expect: deny}'
            print(f"outgate: {file} has no tests; {fix}.", file=sys.stderr)
        elif not as_json:
            for result in results:
                if result.status is not Status.PASSED:
                    print("\n".join(map(printable, _lines(result))))
            own = Counter(result.status for result in results)
            print(f"{file}: {', '.join(f'{own[status]} {status}' for status in Status if own[status])}")
    if as_json:
        tests = [{"file": str(file), **_data(result)} for file, results in runs.items() for result in results]
        print(json.dumps({"ok": ok, **{status.value: counts[status] for status in Status}, "tests": tests}))
    raise typer.Exit(0 if ok else 1)


def _url(result: "Result") -> str:
    probe = result.test.probe
    return probe.authority if probe.scheme is None else f"{probe.scheme}://{probe.authority}{probe.target}"


def _lines(result: "Result") -> list[str]:
    test, decision = result.test, result.decision
    method = f"{test.probe.method} " if test.probe.scheme else ""
    expected = f"{test.expect} ({test.reason})" if test.reason else test.expect
    return [
        f"{test.place}: {result.status}: {method}{_url(result)}",
        f"  expected {expected}, got {decision.verdict} ({decision.reason}): {decision.detail}",
        *([f"  rule: {decision.rule}"] if decision.rule else []),
    ]


def _data(result: "Result") -> dict[str, object]:
    test, decision = result.test, result.decision
    return {
        "place": test.place,
        "status": result.status,
        "method": test.probe.method if test.probe.scheme else None,
        "url": _url(result),
        "expect": test.expect,
        "expect_reason": test.reason,
        "verdict": decision.verdict,
        "reason": decision.reason,
        "rule": decision.rule,
        "detail": decision.detail,
    }
