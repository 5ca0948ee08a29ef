"""`outgate changes`, on the changes of real cells."""

import json
import subprocess

import pytest

from tests.lab.gateway import OUTGATE
from tests.runtime.workspace.apply.applying import git, texts, write

FILES = {"docs/a": "a\n", "docs/b": "b\n", "src/main": "old\n", "both": "old\n"}


class Command:
    def __init__(self, state_dir, user=None):
        self._state_dir, self._user = state_dir, user or {}

    def __call__(self, *arguments, status=0, cwd="/"):
        argv = [*OUTGATE, *arguments, "--state-dir", self._state_dir]
        done = subprocess.run(argv, capture_output=True, text=True, cwd=cwd, timeout=60, **self._user)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout if "--json" in arguments else done.stdout + done.stderr

    def events(self):
        lines = self("audit", "export", "--kind", "changes", "--json").splitlines()
        return sorted(map(json.loads, lines), key=lambda event: event["time"])


@pytest.mark.parametrize("runtime", ["namespace", "namespace-user"], indirect=True)
def test_a_run_is_read_applied_in_parts_undone_and_discarded(cell, runtime):
    workspace = cell.directory(FILES)
    script = (
        "rm -r docs; echo new > src/main; echo cell > both; echo x > .envrc; echo c > closed; chmod 0 closed"
    )
    done = cell("sh", "-ec", script, flags=["--workspace", workspace, "--workspace-mode", "review"])
    outgate = Command(done.state_dir, cell.as_ordinary_user() if runtime.as_user else None)
    write(workspace, {"both": "host\n"})
    (row,) = json.loads(outgate("changes", "list", "--json"))
    run = row["run_id"]
    assert (run, row["state"], row["unapplied"]) == (done.result["run_id"], "ended", True)
    diff = outgate("changes", "diff", run[4:7])
    assert (
        "=== modified src/main  (pending)\n--- a/src/main\n+++ b/src/main\n@@ -1 +1 @@\n-old\n+new\n" in diff
    )
    assert "=== added    .envrc  (withheld: " in diff
    assert "=== modified both  (conflict: " in diff

    assert "changed nothing at 'typo'" in outgate("changes", "apply", run, "docs", "typo", status=2)
    assert "1 file (1 modified)" in outgate("changes", "apply", run, "main", cwd=workspace / "src")
    assert texts(workspace) == {**FILES, "src/main": "new\n", "both": "host\n"}
    result = json.loads(outgate("changes", "apply", run, ".", "--json", status=1))
    assert [each["path"] for each in result["withheld"]] == [".envrc"]
    aside = result["conflicts"][0]["kept_as"]
    outgate("changes", "apply", run, ".envrc")
    applied = {"src/main": "new\n", "both": "host\n", aside: "cell\n", "closed": "c\n", ".envrc": "x\n"}
    assert texts(workspace) == applied
    assert not json.loads(outgate("changes", "list", "--json"))[0]["unapplied"]

    outgate("changes", "undo", run)
    assert texts(workspace) == {**FILES, "both": "host\n"}
    outgate("changes", "discard", run)
    assert "No changes are kept for the run" in outgate("changes", "diff", run, status=2)
    events = outgate.events()
    assert [event["action"] for event in events] == ["kept", *["applied"] * 3, "undone", "discarded"]
    assert {event["session"] for event in events} == {done.result["session"]}
    assert (events[0]["removed"], events[2]["withheld"]) == (["docs/a", "docs/b"], [".envrc"])
    assert "conflicts=both" in outgate("audit", "tail", "--kind", "changes")
    outgate("audit", "verify")


def test_what_an_agent_removed_under_default_settings_comes_back(cell):
    workspace = cell.directory(FILES)
    done = cell("rm", "-rf", "docs", flags=["--workspace", workspace])
    outgate = Command(done.state_dir)
    assert not (workspace / "docs").exists()
    assert "removed  docs/a  (applied)" in outgate("changes", "diff", done.result["run_id"], "--stat")
    outgate("changes", "undo", done.result["run_id"])
    assert texts(workspace) == FILES
    assert outgate.events()[0]["counts"] == {"removed": 2}


def test_changes_are_applied_while_the_cell_runs_and_it_never_sees_the_private_directory(cell):
    workspace = cell.directory({**FILES, ".outgate-applying/left": "secret"})
    script = "mkdir new; echo 1 > new/a; echo 1 > new/b; ls -A | xargs; read x; rm new/b; echo 2 > new/a"
    flags = ["--workspace", workspace, "--workspace-mode", "copy"]
    running = cell.start("sh", "-ec", script, flags=flags, stdin=subprocess.PIPE, text=True)
    assert running.stdout.readline() == "both docs new src\n"
    outgate = Command(running.state_dir)
    (row,) = json.loads(outgate("changes", "list", "--json"))
    outgate("changes", "apply", row["run_id"])
    assert texts(workspace / "new") == {"a": "1\n", "b": "1\n"}
    assert "end it first" in outgate("changes", "undo", row["run_id"], status=2)
    assert cell.finish(running, "\n").returncode == 0
    assert texts(workspace / "new") == {"a": "2\n"}


@pytest.mark.parametrize("runtime", ["namespace", "qemu"], indirect=True)
def test_the_host_and_the_cell_commit_at_once(cell, runtime):
    workspace = cell.directory(FILES)
    git(workspace, "init", "-qb", "main")
    git(workspace, "add", ".")
    git(workspace, "commit", "-qm", "first")
    cells = git(workspace, "commit-tree", "HEAD^{tree}", "-p", "HEAD", "-m", "cell")
    script = f"echo {cells} > .git/refs/heads/main; echo cell > both; echo ready; read x"
    flags = ["--workspace", workspace, "--workspace-mode", "copy"]
    running = cell.start("sh", "-ec", script, flags=flags, stdin=subprocess.PIPE, text=True)
    assert running.stdout.readline() == "ready\n"
    write(workspace, {"both": "host\n"})
    git(workspace, "commit", "-qam", "host")
    run = cell.finish(running, "\n").result["run_id"]
    refs = git(workspace, "for-each-ref", "--format=%(refname) %(subject)").splitlines()
    assert refs == ["refs/heads/main host", f"refs/outgate/{run}/heads/main cell"]
    assert sorted(path.read_text() for path in workspace.glob("both*")) == ["cell\n", "host\n"]
