import json
import shutil
import sys

import pytest

from outgate.audit.journal.checkpoints import open_signing_key
from outgate.base.state_dir import StateDir
from outgate.cli.main import main
from tests.audit.verify.signed import rows, store, write


@pytest.fixture
def directory(tmp_path, monkeypatch):
    (state := StateDir(tmp_path / "state")).prepare()
    monkeypatch.setenv("OUTGATE_STATE_DIR", str(state.path))
    write(state.audit, 5, key=open_signing_key(state))
    return state.audit


@pytest.fixture
def audit(directory, monkeypatch, capsys):
    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["outgate", "audit", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == status
        return "".join(capsys.readouterr())

    return run


def test_a_copy_needs_only_segments_and_the_public_key(audit, directory, tmp_path):
    copy, key = (
        shutil.copytree(directory, tmp_path / "copy"),
        shutil.copy(directory.parent / "audit.pub", tmp_path),
    )
    shutil.rmtree(directory.parent)
    output = audit("verify", "--state-dir", copy, "--key", key)
    assert "Intact: 9 events in 1 stream" in output
    assert "Not yet covered by a signature: 0 events." in output


def test_damage_is_named(audit, directory):
    lines = rows(directory)
    store(directory, [*lines[:3], lines[3].changed(verdict="allow"), *lines[4:]])
    stream, file = lines[3].event["stream"], lines[3].file
    assert f"edited: stream {stream}, seq 4, file {file}, line 4\n" in audit("verify", status=1)
    result = json.loads(audit("verify", "--json", status=1))
    assert result["intact"] is False
    assert result["faults"][0].items() >= {"kind": "edited", "seq": 4, "file": file, "line": 4}.items()


def test_an_export_shows_a_cut_tail_and_a_deleted_journal(audit, directory, tmp_path):
    (siem := tmp_path / "siem").write_text(audit("export", "--format", "cef", "--kind", "checkpoint"))
    assert "Compared with 2 checkpoints" in audit("verify", "--checkpoint", siem)
    store(directory, rows(directory)[:4])
    assert "has no end and no lock file" in audit("verify")
    assert "cut_tail: " in audit("verify", "--checkpoint", siem, status=1)
    shutil.rmtree(directory)
    assert "deleted_stream: " in audit("verify", "--checkpoint", siem, status=1)


def test_a_file_name_cannot_steer_the_terminal(audit, directory):
    (directory / "\x1b[2J\nIntact.jsonl").touch()
    assert "file \\x1b[2J\\nIntact.jsonl" in audit("verify", status=1)


def test_bad_input_is_never_called_intact(audit, directory, tmp_path):
    (empty := tmp_path / "empty").touch()
    assert "There is no journal" in audit("verify", "--state-dir", tmp_path / "absent", status=2)
    assert "cannot be read" in audit("verify", "--state-dir", empty, status=2)
    assert "not an Ed25519 public key" in audit("verify", "--key", directory.parent / "audit.key", status=2)
    assert "holds no checkpoint" in audit("verify", "--checkpoint", empty, status=2)
    assert "cannot be read" in audit("verify", "--checkpoint", tmp_path, status=2)
