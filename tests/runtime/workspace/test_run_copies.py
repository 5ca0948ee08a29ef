"""A copy of the workspace through a whole run: what the cell sees, and what the host gets and keeps."""

import contextlib
import os
import signal
import subprocess

import pytest

from outgate.base.state_dir import StateDir
from outgate.runtime.workspace.change import Kind
from outgate.runtime.workspace.copies.kept import KeptRun
from tests.lab import seal
from tests.lab.cells import ORDINARY
from tests.lab.gateway import OUTGATE
from tests.lab.waiting import wait_for
from tests.lab.world import find_program

BEFORE = {"keep": "same", "edit": "old", "gone": "x", "docs/a": "a", "docs/deep/b": "b"}
EDITS = "printf new > edit; rm gone; rm -r docs; mkdir -p docs src; printf c > docs/c; printf d > src/d"
AFTER = {"keep": "same", "edit": "new", "docs/c": "c", "src/d": "d"}
COUNTS = {"added": 2, "modified": 1, "removed": 3}
BOTH_USERS = pytest.mark.parametrize("as_user", [False, True], ids=["root", "user"])

needs_root = pytest.mark.skipif(not seal.is_real_root(), reason="needs root")


def files(top):
    return {str(path.relative_to(top)): path.read_text() for path in top.rglob("*") if path.is_file()}


def counts(done):
    return {key: done.result["changes"][key] for key in COUNTS}


def flags(workspace, mode, *more):
    return ["--workspace", workspace, "--workspace-mode", mode, *more]


def kept_runs(run):
    return KeptRun.all(StateDir(run.state_dir))


def apply_kept(cell, run, as_user=False):
    (kept,) = kept_runs(run)
    user = cell.as_ordinary_user() if as_user else {}
    argv = [*OUTGATE, "changes", "apply", kept.id, "--state-dir", run.state_dir]
    subprocess.run(argv, check=True, cwd="/", **user)


@contextlib.contextmanager
def mounted(place, *arguments):
    subprocess.run([find_program("mount"), "--no-mtab", *arguments, place], check=True)
    try:
        yield place
    finally:
        subprocess.run([find_program("umount"), "--no-mtab", "--lazy", place], check=True)


@pytest.mark.parametrize("runtime", ["gvisor", "namespace", "namespace-user", "qemu"], indirect=True)
def test_review_keeps_the_changes_until_they_are_applied(cell, runtime):
    workspace = cell.directory(BEFORE)
    done = cell("sh", "-ec", EDITS, flags=flags(workspace, "review"))
    assert (done.returncode, files(workspace), counts(done)) == (0, BEFORE, COUNTS)
    assert "changed 6 files (2 added, 1 modified, 3 removed); kept for review" in done.stderr
    assert kept_runs(done)[0].record.unapplied
    apply_kept(cell, done, runtime.as_user)
    assert files(workspace) == AFTER


@pytest.mark.parametrize(
    ("ending", "more", "status"),
    [("exit 3", (), 3), ("sleep 100", ("--timeout", "2s"), 124), ("echo ready; exec sleep 100", (), 130)],
    ids=["failure", "timeout", "interrupt"],
)
def test_copy_applies_however_the_command_ends(cell, ending, more, status):
    workspace = cell.directory(BEFORE, as_user=True)
    process = cell.start("sh", "-ec", f"{EDITS}; {ending}", flags=flags(workspace, "copy", *more))
    if status == 130:
        assert (process.stdout.readline(), files(workspace)) == ("ready\n", BEFORE)
        process.send_signal(signal.SIGINT)
    done = cell.finish(process)
    assert (done.returncode, files(workspace), counts(done)) == (status, AFTER, COUNTS)
    assert {path.stat().st_uid for path in workspace.rglob("*")} == {workspace.stat().st_uid}
    assert not kept_runs(done)[0].record.unapplied


def test_live_mode_counts_too_and_keeps_nothing(cell):
    workspace = cell.directory(BEFORE)
    done = cell("sh", "-ec", EDITS, flags=flags(workspace, "live"))
    assert (files(workspace), counts(done), kept_runs(done)) == (AFTER, COUNTS, [])
    assert done.stderr == "outgate: changed 6 files (2 added, 1 modified, 3 removed)\n"


def test_a_run_that_changes_nothing_or_never_starts_leaves_nothing(cell):
    workspace = cell.directory(BEFORE)
    done = cell("cat", "keep", flags=flags(workspace, "copy"))
    assert (done.stdout, done.stderr) == ("same", "outgate: changed 0 files\n")
    assert cell("no-such-command", flags=flags(workspace, "copy")).returncode == 127
    assert not any((done.state_dir / "changes").iterdir())


@BOTH_USERS
@pytest.mark.parametrize("more", [(), ("--disk", "8MiB")], ids=["disk", "memory"])
def test_a_killed_supervisor_loses_none_of_the_work(cell, more, as_user):
    workspace = cell.directory(BEFORE, as_user=as_user)
    script, options = f"{EDITS}; echo ready; sleep 100", {"as_user": as_user, "start_new_session": True}
    process = cell.start("sh", "-ec", script, flags=flags(workspace, "copy", *more), **options)
    assert process.stdout.readline() == "ready\n"
    (run,) = kept_runs(process)
    assert run.is_running
    assert "src/d" in [each.path for each in run.copies()[0].changes()]
    os.killpg(process.pid, signal.SIGKILL)
    cell.finish(process)
    wait_for(lambda: not run.is_running, "the end of the run's processes")
    following = cell("true", flags=flags(workspace, "copy"), as_user=as_user)
    assert f"{run.id} in {workspace} was killed, and its changes are kept" in following.stderr
    assert files(workspace) == BEFORE
    apply_kept(cell, process, as_user)
    assert files(workspace) == AFTER


@pytest.mark.parametrize("runtime", ["gvisor", "namespace-user"], indirect=True)
def test_disk_bounds_what_is_written_and_not_what_is_there(cell, runtime):
    workspace = cell.directory({"large": "x" * (8 << 20)})
    script = "wc -c < large; printf ok > small; head -c 8M /dev/zero > flood"
    done = cell("sh", "-c", script, flags=flags(workspace, "copy", "--disk", "2MiB"))
    assert (done.returncode, done.stdout, done.result["limit"]) == (1, f"{8 << 20}\n", "disk")
    assert (workspace / "small").read_text() == "ok"
    assert 1 << 20 < (workspace / "flood").stat().st_size <= 2 << 20


_CLOSED = """
import os, stat, sys
def refused(call, *arguments):
    try:
        call(*arguments)
    except OSError:
        return True
    return False
assert os.listdir("state") == [] and open("secret").read() == open("alias").read() == ""
assert open("fixed/file").read() == "fixed" and refused(open, "fixed/file", "w")
assert refused(os.mknod, "docs/a2", stat.S_IFCHR, 0)
open("linked", "w").write("changed")
open("docs/new", "w").close()
for name in ("user.overlay.opaque", "trusted.overlay.opaque", "user.overlay.redirect"):
    refused(os.setxattr, "docs", name, b"y")
"""


@pytest.mark.parametrize("runtime", ["gvisor", "namespace", "namespace-user"], indirect=True)
def test_hidden_and_read_only_paths_hold_and_no_mark_can_be_forged(cell, runtime):
    workspace = cell.directory({"secret": "key", "fixed/file": "fixed", "docs/a": "a"})
    outside = cell.directory({"file": "outside"}) / "file"
    (workspace / "linked").hardlink_to(outside)
    (workspace / "alias").hardlink_to(workspace / "secret")
    more = ("--state-dir", workspace / "state", "--hide", workspace / "secret", "--ro", workspace / "fixed")
    done = cell("/usr/bin/python3", "-c", _CLOSED, flags=flags(workspace, "copy", *more))
    assert done.returncode == 0, done.stderr
    assert counts(done) == {"added": 1, "modified": 1, "removed": 0}
    assert [path.read_text() for path in (outside, workspace / "linked")] == ["outside", "changed"]
    assert sorted(os.listdir(workspace / "docs")) == ["a", "new"]


@BOTH_USERS
@pytest.mark.parametrize("more", [(), ("--disk", "1MiB")], ids=["disk", "memory"])
def test_a_mount_in_the_workspace_leads_to_a_full_copy(cell, more, as_user):
    before = {**BEFORE, "large": "x" * (2 << 20), "private/secret": "key"}
    workspace, volume = cell.directory(before, as_user=as_user), cell.directory({"b": "b"}, as_user=as_user)
    # A real directory can be renamed, and takes along the cover of what is hidden in it.
    script = 'test "$(cat docs/deep/b private/secret)" = b; printf B > docs/deep/b; mv private moved; rm gone'
    with mounted(workspace / "docs/deep", "--bind", volume):
        given = flags(workspace, "copy", "--hide", workspace / "private/secret", *more)
        done = cell("sh", "-ec", script, flags=given, as_user=as_user)
    assert done.returncode == 0, done.stderr
    assert "in full, since other file systems are mounted in it" in done.stderr
    assert (files(volume), (workspace / "gone").exists()) == ({"b": "B"}, False)
    assert (workspace / "private/secret").read_text() == "key"
    assert not kept_runs(done)[0].copies()[0].is_overlay


@needs_root
def test_a_full_copy_leaves_out_what_is_private_to_another_user(cell):
    workspace = cell.directory({"public": "a", "private": "b", "closed/public": "c", "volume/x": ""})
    for name, mode in (("public", 0o644), ("private", 0o600), ("closed", 0o700)):
        os.chown(workspace / name, 4242, 4242)
        (workspace / name).chmod(mode)
    with mounted(workspace / "volume", "--bind", cell.directory()):
        done = cell("sh", "-c", "cat public private closed/public", flags=flags(workspace, "copy"))
    assert ("in full" in done.stderr, done.stdout) == (True, "a")
    assert [(workspace / name).read_text() for name in ("private", "closed/public")] == ["b", "c"]


@needs_root
def test_file_systems_that_hold_no_upper_directory_or_map_no_owners(cell):
    lower, upper, work, top = (cell.directory() for _ in range(4))
    layers = f"lowerdir={lower},upperdir={upper},workdir={work}"
    with mounted(top, "-t", "overlay", "-o", layers, "overlay"):
        plain, state = cell.directory(BEFORE), ("--state-dir", top / "state")
        done = cell("sh", "-ec", EDITS, flags=flags(plain, "review", *state))
        assert ("in full" in done.stderr, files(plain)) == (False, BEFORE)
        assert ("gone", Kind.REMOVAL) in [
            (it.path, it.kind) for it in kept_runs(done)[0].copies()[0].changes()
        ]
        apply_kept(cell, done)
        assert files(plain) == AFTER

    with mounted(top, "-t", "ramfs", "ramfs"):
        subprocess.run(["cp", "-a", cell.directory(BEFORE), top / "project"], check=True)
        done = cell("sh", "-ec", EDITS, flags=flags(top / "project", "review"))
        assert "in full, since its file system has no idmapped mounts" in done.stderr
        assert files(top / "project") == BEFORE
        assert not list(kept_runs(done)[0].path.rglob("keep"))  # what did not change is not kept
        apply_kept(cell, done)
        assert (files(top / "project"), counts(done)) == (AFTER, COUNTS)


@needs_root
def test_a_hidden_mount_needs_no_full_copy_and_another_group_does(cell):
    workspace, volume = cell.directory(BEFORE), cell.directory({"secret": "key"})
    with mounted(workspace / "docs", "--bind", volume):
        done = cell("ls", "docs", flags=flags(workspace, "copy", "--hide", workspace / "docs"))
    assert (done.stdout, done.stderr) == ("", "outgate: changed 0 files\n")

    for path in (workspace, *workspace.rglob("*")):
        os.chown(path, ORDINARY, ORDINARY + 1)
    done = cell("sh", "-ec", EDITS, flags=flags(workspace, "copy"), as_user=True)
    assert "in full, since it belongs to another user or group" in done.stderr
    assert (done.returncode, files(workspace)) == (0, AFTER), done.stderr


@needs_root
def test_a_full_copy_is_synchronised_too(cell):
    workspace = cell.directory(BEFORE)
    script = "printf c > docs/deep/c; until test -e reply; do sleep 0.02; done"
    with mounted(workspace / "docs/deep", "--bind", cell.directory()):
        process = cell.start("sh", "-ec", script, flags=flags(workspace, "sync"))
        wait_for((workspace / "docs/deep/c").exists, "the cell's file")
        (workspace / "reply").touch()
        assert cell.finish(process).returncode == 0
