"""`outgate run --summary`, and the example workflow that uses it."""

import os
import re
import subprocess

import pytest

from outgate.base.cell_protocol import Denial
from outgate.base.errors import OutgateError
from outgate.cli.run.summary import SummaryFile, markdown
from outgate.runtime.result import RunResult
from tests.lab.gateway import OUTGATE
from tests.lab.seal import REPOSITORY


def test_it_adds_what_was_reached_and_refused(cell):
    summary = cell.directory({"summary.md": "An earlier step"}) / "summary.md"
    urls = ["https://origin.test/bytes/5000"] * 2 + ["https://canary.test/", "http://closed.test/"]
    script = f"curl -s {' '.join(urls)} > /dev/null; exit 3"
    done = cell("sh", "-c", script, allow=["origin.test", "closed.test"], flags=["--summary", summary])
    text = summary.read_text()
    assert done.returncode == 3
    assert text.startswith("An earlier step\n\n### Outgate: `sh`\n\nExit status 3 under namespace")
    reached, refused = text.split("**Refused**")
    assert re.search(r"\| `origin.test:443` \| 2 \| 0 \| \d+ B \| (9|10)\.\d KiB \|", reached)
    assert "closed.test" not in reached
    assert "| `canary.test:443` | `host_not_allowed` | 1 |" in refused


@pytest.mark.parametrize(
    "host",
    ["a`<img src=x>`", "a|b\\", "a\n::error::b", "a\r# b", "##[error]a", "a\u2028\u202e\udcff", "&lt;" * 999],
)
def test_a_cells_text_stays_in_its_code_span(host):
    denials = (Denial("connect", host, None, "invalid_host", "deny", 1),)
    text = markdown(RunResult(session="s-1", denials=denials), "sh", {}, whole=True)
    assert re.search(r"--- \|\n\| `[\w%:\[\] .-]{1,300}` \| `invalid_host` \| 1 \|\n\Z", text, re.ASCII)


def test_a_file_that_the_cell_could_write_is_refused(tmp_path):
    (workspace := tmp_path / "work").mkdir()
    (workspace / "link").symlink_to(tmp_path)
    for path in (workspace / "summary.md", workspace / "link/summary.md"):
        with pytest.raises(OutgateError, match="in the workspace"):
            SummaryFile(path, [workspace])
    SummaryFile(workspace / "../summary.md", [workspace]).add(RunResult(), "sh", None)
    assert "did not start (exit status 125)" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("flag", ["--summary", "--result", "--learn"])
def test_a_workspace_is_known_by_a_tilde_too(tmp_path, flag):
    """No shell expands the ~ of `--workspace=~/work`, and the Python API has no shell."""
    (tmp_path / "work").mkdir()
    (tmp_path / "work/out").symlink_to(tmp_path)  # as an earlier cell left it
    words = ["run", "--workspace=~/work", "--runtime=none", flag, tmp_path / "work/out/file", "true"]
    env = os.environ | {"HOME": str(tmp_path)}
    done = subprocess.run([*OUTGATE, *words], env=env, capture_output=True, text=True)
    assert "in the workspace" in done.stderr
    assert not (tmp_path / "file").exists()


def test_without_its_gateway_it_does_not_claim_that_nothing_was_reached():
    text = markdown(RunResult(session="s-1", gateway_lost=True), "sh", {}, whole=True)
    assert "more may have been reached" in text


@pytest.mark.needs("actionlint")
def test_the_example_workflow_and_its_policy_are_sound():
    subprocess.run(["actionlint", "examples/github-actions.yml"], cwd=REPOSITORY, check=True)
    subprocess.run([*OUTGATE, "policy", "test", "examples/ci-policy.yaml"], cwd=REPOSITORY, check=True)
