"""What `outgate changes diff` shows, and what the journal gets."""

import json
import shutil
from contextlib import closing
from pathlib import Path

from outgate.audit.display import describe
from outgate.audit.journal.encoding import MAX_FIELD
from outgate.runtime.change_event import event_fields
from outgate.runtime.workspace import diff
from outgate.runtime.workspace.change import Action, Applied, Conflict, Kind, Outcome, Skipped
from outgate.runtime.workspace.host_tree import HostTree
from tests.runtime.workspace.apply.applying import Sides, git, write


def shown(sides):
    with (
        sides.applier() as applier,
        applier.differences(sides.changes()) as differences,
        closing(HostTree(sides.host)) as tree,
    ):
        return {each.path: each.lines for each in diff.describe(differences, sides.host, tree, lines=True)}


def test_each_kind_of_change_reads_the_same_before_and_after_it_is_applied(tmp_path):
    sides = Sides(tmp_path)
    sides.start(
        {"text": "a\n\tb\n", "script": "s", "docs/gone": "g\n", "dos": "a\r\n", ".env": "KEY=real\nA=1\n"}
    )
    write(sides.cell, {"text": "a\n\tc", "binary": "\0\1", "dos": "b\r\n", ".env": "KEY=real\nA=2\n"})
    (sides.cell / "script").chmod(0o755)
    (sides.cell / "link").symlink_to("/etc/passwd")
    (sides.cell / "empty").mkdir()
    shutil.rmtree(sides.cell / "docs")
    expected = {
        ".env": ["--- a/.env", "+++ b/.env", "@@ -2 +2 @@", "-A=1", "+A=2"],
        "binary": ["(a binary file: 2 B)"],
        "docs/gone": ["--- a/docs/gone", "+++ /dev/null", "@@ -1 +0,0 @@", "-g"],
        "dos": ["--- a/dos", "+++ b/dos", "@@ -1 +1 @@", "-a", "+b"],
        "empty/": [],
        "link": ["+(a link to /etc/passwd)"],
        "script": ["mode 644 -> 755"],
        "text": [
            "--- a/text",
            "+++ b/text",
            "@@ -1,2 +1,2 @@",
            " a",
            "-\tb",
            "+\tc",
            r"\ No newline at end of file",
        ],
    }
    assert shown(sides) == expected
    sides.apply()
    write(sides.host, {"text": "the host's later edit"})
    assert shown(sides) == expected


def test_a_cells_text_cannot_steer_the_terminal(tmp_path):
    sides = Sides(tmp_path)
    sides.start()
    (sides.cell / "f").write_bytes("rm -rf ~\r+harmless\x1b[2K\u202e\x9b\n".encode() + b"\xff\n")
    assert shown(sides)["f"][3:] == [r"+rm -rf ~\r+harmless\x1b[2K\u202e\x9b", r"+\xff"]


def test_a_large_file_is_summarised(tmp_path):
    sides = Sides(tmp_path)
    sides.start({"long": "a\n", "longer": "a\n"})
    lines = "".join(f"{number}\n" for number in range(diff.MOST_LINES))
    write(sides.cell, {"full": "x" * diff.LARGEST_TEXT, "over": "x" * (diff.LARGEST_TEXT + 1)})
    write(sides.cell, {"long": lines, "longer": f"{lines}more\n"})
    found = shown(sides)
    assert (found["full"][2], found["long"][-1]) == ("@@ -0,0 +1 @@", "+19999")
    assert found["over"] == ["(a large file: 1.0 MiB)"]
    assert found["longer"] == ["(too many lines to compare: 1 -> 20,001)"]


def test_gits_files_are_shown_as_refs_and_commits(tmp_path):
    sides = Sides(tmp_path)
    git(sides.host, "init", "-qb", "main")
    git(sides.host, "commit", "-qm", "old", "--allow-empty")
    sides.start()
    git(sides.cell, "switch", "-qc", "side")
    for name in ("one", "two"):
        write(sides.cell, {name: ""})
        git(sides.cell, "add", name)
        git(sides.cell, "commit", "-qm", f"Add {name}")
    two, one = git(sides.cell, "log", "-2", "--format=%h", "--abbrev=12").split()
    assert shown(sides) == {
        ".git/HEAD": ["ref: refs/heads/main -> ref: refs/heads/side"],
        ".git/index": ["(the index differs in 2 files)"],
        ".git/refs/heads/side": [f"none -> {two}", f"  {two} Add two", f"  {one} Add one"],
        "one": [],
        "two": [],
    }


def test_the_event_has_full_counts_and_bounded_paths():
    names = [f"node_modules/{number}/{'\U0001f600\udcff\n' * 2000}" for number in range(500)] + ["top"]
    outcome = Outcome(
        applied=[Applied(name, action, Kind.FILE) for name in names for action in Action],
        withheld=[Skipped(name, "why") for name in names],
        conflicts=[Conflict(name, "why") for name in names],
        failed=[Skipped(name, "why") for name in names],
    )
    fields = event_fields({Path("/w"): outcome}, Path("/w"))
    assert set(fields["counts"].values()) == {501}
    for name in fields["counts"]:
        assert fields[name][0] == "top"
        assert fields[name][1].startswith("node_modules/0/")
        assert len(json.dumps(fields[name])) < MAX_FIELD
    event = {"time": "t", "session": "s", "kind": "changes", "id": "1", "action": "applied", **fields}
    assert "withheld=top,node_modules/0/" in describe(event, colour=False)
