"""Follows each start page of the manual in one shell, as its reader does.

A `yaml` block that opens with `# NAME` is saved under that name. The commands of `console` blocks are run,
and each line shown below one must be in its output, where `...` stands for any text.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lab import addresses

PAGES = Path(__file__).parents[2] / "docs/start"
SEPARATOR = "<<< next command >>>"
UNTIL_READY = "curl -fso /dev/null --retry 60 --retry-delay 1 --retry-all-errors http://127.0.0.1:9080/readyz"


@pytest.mark.needs("bash", "curl", "bwrap")
@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", ["coding-agent.md", "platform.md", "security-team.md"])
def test_the_commands_print_what_the_page_shows(page, cell, origin, dns, ca):
    text = (PAGES / page).read_text()
    lab_settings = {
        "upstream_dns": addresses.DNS,
        "upstream_ca": ca.path,
        "assume_public": addresses.PUBLIC_NETWORKS[0],
    }
    files = dict(re.findall(r"(?s)```yaml\n# (\S+)\n(.*?)```", text))
    if "config.yaml" in files:  # Its baseline locks these settings against variables.
        files["config.yaml"] += "".join(f"{key}: [{value}]\n" for key, value in lab_settings.items())
    project = cell.directory(files)
    transcript = "".join(re.findall(r"(?s)```console\n(.*?)```", text))
    steps = [step.splitlines() for step in re.split(r"(?m)^\$ ", transcript)[1:]]
    script = ["trap 'kill $(jobs -p) 2>/dev/null; wait' EXIT"]
    for command, *_ in steps:
        script += [command, UNTIL_READY if command.endswith("&") else "", f"echo '{SEPARATOR}'"]
    for host in ("example.com", "example.org"):
        dns.set(host, addresses.ORIGIN)
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(cell.directory()),
        **{f"OUTGATE_{key.upper()}": str(value) for key, value in lab_settings.items()},
    }
    printed = subprocess.run(
        ["bash", "-c", "\n".join(["exec 2>&1", *script])],
        cwd=project,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    ).stdout
    print(printed)

    for (command, *shown), output in zip(steps, printed.split(SEPARATOR)[:-1], strict=True):
        for line in shown:
            pattern = ".*".join(map(re.escape, line.split("...")))
            assert re.search(f"(?m)^{pattern}$", output), f"`{command}` does not print {line!r}"
    assert {(request.method, request.header("host")) for request in origin.requests} == {
        ("GET", "example.com")
    }
