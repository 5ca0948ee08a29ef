"""The host's side of the edits in a gVisor sandbox, whose helper the cell controls."""

import os
import threading
from contextlib import closing

import pytest

from outgate.runtime.backends.sandbox_editor import SandboxEditor
from outgate.runtime.files import mounts
from outgate.runtime.spec import User
from outgate.runtime.workspace.change import Change
from outgate.runtime.workspace.host_tree import HostTree
from outgate.runtime.workspace.sync.edits import Edit, Method


@pytest.fixture
def editor(tmp_path, monkeypatch):
    """An editor whose run has stopped, so it reads one answer and waits for no helper."""
    monkeypatch.setattr(mounts, "mount_memory", lambda *_: None)
    (stopped := threading.Event()).set()
    (tmp_path / "view").mkdir()
    return SandboxEditor(tmp_path / "disk", tmp_path / "memory", User(os.geteuid(), os.getegid()), stopped)


def overwrite(editor, view, before=None):
    edit = Edit(Change.holding("file", b"new"), before, True, ".outgate-0", Method.IN_PLACE)
    with closing(HostTree(view)) as tree:
        return editor.edit(view, tree, [edit])


@pytest.mark.parametrize(("hole", "made"), [(0, {"file"}), (1 << 20, set())])
def test_only_the_start_of_a_sparse_answer_is_read(editor, tmp_path, hole, made):
    with (tmp_path / "memory/answer").open("wb") as answer:
        answer.seek(hole)
        answer.write(b"\nmade 0\nend 1\n")
    assert overwrite(editor, tmp_path / "view") == made


def test_a_mode_is_restored_on_the_file_that_was_checked(editor, tmp_path, monkeypatch):
    file, moved, outside = tmp_path / "view/file", tmp_path / "view/moved", tmp_path / "outside"
    outside.touch(0o600)
    file.touch()
    file.chmod(0o666)
    before, chmod = file.stat(), os.chmod
    file.chmod(0o444)

    def swap_first(path, mode, **options):
        if mode == 0o666:
            file.rename(moved)
            file.symlink_to(outside)
        chmod(path, mode, **options)

    monkeypatch.setattr(os, "chmod", swap_first)
    overwrite(editor, tmp_path / "view", before)
    assert [each.stat().st_mode & 0o777 for each in (moved, outside)] == [0o666, 0o600]
