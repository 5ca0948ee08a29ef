"""Which files of a directory are masked, and what of a cell's changes to them passes the screen."""

import os
import subprocess
from pathlib import Path

import pytest

from outgate.base.errors import OutgateError
from outgate.cli.run.hidden import hidden_paths, refuse_links
from outgate.runtime.spec import Files
from outgate.runtime.workspace.change import Change, Kind, Rewrite
from outgate.runtime.workspace.masks.directory import RunMasks
from outgate.runtime.workspace.masks.screen import MaskScreen

VALUE, OTHER = "q7Zp2Lx9Vb4Nw8Rt1Ky6", "m3Jc8Ws5Ye2Ua7Gi4Xo9"
ENV = f"PORT=1\nAPI_KEY={VALUE}\n"


@pytest.fixture
def work(tmp_path):
    (work := tmp_path / "work").mkdir()
    return work


def write(work, files):
    for name, text in files.items():
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(text)


def git(work, script):
    script = f'set -e; git() {{ command git -c user.name=a -c user.email=a@a.example "$@"; }}; {script}'
    subprocess.run(["sh", "-c", script], cwd=work, check=True, capture_output=True)


def scanned(work, placeholders=(), given=(), send=None, **fields):
    (masks := RunMasks(Files(work, **fields), dict(placeholders), given, send)).scan()
    return masks


def shown(work, **options):
    return {path: content.decode() for path, content in scanned(work, **options).of(work).contents()}


def test_untracked_files_are_masked_at_any_depth(work):
    left = [".env.test", ".env.example", "node_modules/p/.env", "shown/.env", "hidden/.env", "notes.txt"]
    masked = [".env", "a/b/.env.local", "a/prod.env", ".aws/credentials", "objects/.env"]
    write(work, {name: f"# {name}\n{ENV}" for name in (*left, *masked)} | {"HEAD": "", "b/.env": "PORT=1"})
    git(work, f"git init; git add .env.test; git remote add o https://me:{OTHER}@a.example/r")
    write(work, {".git/modules/m/FETCH_HEAD": f"1\t\tbranch of https://me:{OTHER}@a.example/m"})
    found = shown(work, shown=(work / "shown",), hidden=(work / "hidden",))
    assert set(found) == {*masked, ".git/config", ".git/modules/m/FETCH_HEAD"}
    assert not any(VALUE in text or OTHER in text for text in found.values())


@pytest.mark.parametrize(
    "init", ["git init", "git init --object-format=sha256", "git init; git config index.version 4"]
)
def test_a_tracked_file_has_only_its_uncommitted_values_masked_and_no_program_runs(work, init):
    write(work, {".env": ENV})
    git(work, f"{init}; git add .env; git commit -m one; git config core.fsmonitor 'touch {work}/ran'")
    assert shown(work) == {}
    write(work, {".env": f"{ENV}NEW_KEY={OTHER}\n"})
    assert VALUE in (text := shown(work)[".env"]) and OTHER not in text
    assert not (work / "ran").exists()


def test_an_earlier_cell_cannot_unmask_a_file(work, tmp_path):
    write(work, {".env": ENV, "real.txt": f"API_KEY={OTHER}", "../outside": ENV})
    (work / ".env.local").symlink_to("real.txt")
    write(work, {".env": shown(work)[".env"]})
    git(work, "git init; git add -f .env; git commit -m 'with the mask'")
    write(work, {".env": ENV})
    os.link(work / ".env", work / "twin")
    for link, target in {"a.pem": ".env", "b.pem": "real.txt", ".env.out": "../outside"}.items():
        (work / link).symlink_to(target)
    found = shown(work)
    assert set(found) == {".env", "twin", "real.txt"}
    assert not any(VALUE in text or OTHER in text for text in found.values())
    with pytest.raises(OutgateError, match="leads through a link"):
        refuse_links([work / "a.pem"], [work])
    refuse_links([work / ".env"], [work])


def test_a_secret_of_the_run_shows_as_its_placeholder_whatever_it_looks_like(work):
    write(work, {".env": f"PLAIN=justwords\nCOPY=otherwords\nAPI_KEY={VALUE}"})
    text = shown(work, placeholders={"PLAIN": "outgate-placeholder-A", "otherwords": "outgate-placeholder-B"})
    assert text[".env"].startswith(
        "PLAIN=outgate-placeholder-A\nCOPY=outgate-placeholder-B\nAPI_KEY=outgate-masked"
    )


def test_a_value_that_the_host_saves_later_is_masked_and_guarded(work):
    write(work, {".env": f"{ENV}PASSED_KEY=p4ss3d0nPurp0se"})
    sent = []
    masks = scanned(work, given=["p4ss3d0nPurp0se"], send=sent.append)
    assert masks.take_values() == {VALUE: "API_KEY in .env"}
    assert OTHER.encode() not in masks.of(work).for_cell("new/.npmrc", f"_authToken={OTHER}".encode())
    assert sent == [{OTHER: "_authToken in new/.npmrc"}]
    assert masks.of(work).for_cell("notes.txt", ENV.encode()) == ENV.encode()


def test_the_screen_keeps_masks_off_the_host_and_values_on_it(work, tmp_path):
    write(work, {".env": ENV, "real.txt": ENV})
    (work / ".env.link").symlink_to("real.txt")
    masks = scanned(work).of(work)
    masks.record.keep_in(tmp_path)
    seen = dict(masks.contents())[".env"]
    write(work, {"own/.env": "MY_KEY=written-by-the-cell"})

    def verdict(change):
        return MaskScreen(work, tmp_path).screen([change]).get(change.path)

    assert verdict(Change.holding(".env", seen + b"A=1\n")) == Rewrite(f"{ENV}A=1\n".encode())
    assert verdict(Change.holding(".env", seen.replace(b"API", b"MY"))).final
    assert verdict(Change.holding(".env.local", seen)).final
    for change in (
        Change(".env", Kind.REMOVAL),
        Change.holding(".env", b""),
        Change(".env.link", Kind.REMOVAL),
    ):
        assert verdict(change).final is False
    assert verdict(Change.holding("own/.env", b"MY_KEY=changed")) is None
    assert VALUE not in (tmp_path / "masks.json").read_text()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (".env*", ".env a/b/.env.local"),
        ("**/*.txt", "a/b/c.txt a/d.txt"),
        ("a/*.txt", "a/d.txt"),
        ("a/**", "a/b a/d.txt"),
        ("a/**/c.*", "a/b/c.txt"),
        ("[id].ts", "[id].ts"),
        ("a/b", "a/b"),
        (".evn*", None),
        ("missing", None),
    ],
)
def test_hide_takes_patterns_and_refuses_what_matches_nothing(work, monkeypatch, pattern, expected):
    write(work, dict.fromkeys([".env", "a/b/.env.local", "a/b/c.txt", "a/d.txt", "[id].ts", "../e.txt"], ""))
    (work / "up").symlink_to("..")
    monkeypatch.chdir(work)
    if expected is None:
        with pytest.raises(OutgateError, match="matches nothing"):
            hidden_paths([Path(pattern)], [work])
    else:
        found = hidden_paths([Path(pattern)], [work])
        assert {path.absolute() for path in found} == {work / name for name in expected.split()}


def test_too_many_files_to_mask_or_hide_are_refused(work, monkeypatch):
    monkeypatch.setattr("outgate.runtime.workspace.masks.directory.MOST_FILES", 2)
    monkeypatch.setattr("outgate.cli.run.hidden.MOST_MATCHES", 2)
    write(work, {"a.env": ENV, "b.env": ENV})
    assert len(shown(work)) == len(hidden_paths([Path("*.env")], [work])) == 2
    write(work, {"c.env": ENV})
    with pytest.raises(OutgateError, match="more than 2 credential files"):
        shown(work)
    with pytest.raises(OutgateError, match="more than 2 paths"):
        hidden_paths([Path("*.env")], [work])
