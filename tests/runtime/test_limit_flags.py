"""`--memory`, `--cpus`, `--pids` and `--disk` with a workspace and no contract, on each runtime."""

import pytest

SCRIPT = """
    cp given made
    head -c 12M /dev/zero > large || echo disk; rm large
    (for n in $(seq 80); do sleep 1 & done) 2>/dev/null || echo processes
    sleep 1.5; head -c 300M /dev/zero | tail > /dev/null || echo memory
"""


@pytest.mark.needs(root=True)
def test_each_limit_holds_beside_a_workspace_or_the_cell_does_not_start(cell, runtime):
    work = cell.directory({"given": "text"})
    limits = ["--memory=160MiB", "--cpus=1.5", "--pids=32", "--disk=8MiB"]
    done = cell("sh", "-c", SCRIPT, flags=["--workspace", work, *limits])
    if runtime.as_user:  # nobody has delegated a cgroup to this user
        assert (done.returncode, done.stdout) == (125, "")
        assert "cannot enforce" in done.stderr and "--" in done.stderr
        return
    assert done.stdout.split()[:2] == ["disk", "processes"], done.stderr
    assert done.result["limit"] == "memory", done.stderr
    assert [(path.name, path.read_text()) for path in sorted(work.iterdir())] == [
        ("given", "text"),
        ("made", "text"),
    ]
