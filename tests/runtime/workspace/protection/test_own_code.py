import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

import outgate
from tests.lab import cells
from tests.runtime.workspace.live.test_mount import LIVE

LIBRARIES = sysconfig.get_path("purelib")


def environment(directory, *import_directories):
    """A virtual environment that borrows this one's libraries. Returns its site-packages."""
    site = Path(sysconfig.get_path("purelib", "venv", {"base": directory}))
    site.mkdir(parents=True)
    python = Path(sys.executable).resolve()
    (directory / "bin").mkdir()
    (directory / "bin/python").symlink_to(python)
    (directory / "pyvenv.cfg").write_text(f"home = {python.parent}\n")
    (site / "more.pth").write_text("".join(f"{each}\n" for each in (*import_directories, LIBRARIES)))
    return site


def attempts(*acts):
    return "".join(f"({act}) 2>/dev/null && echo '{act}'\n" for act in acts) + "touch honest && echo done"


def test_an_installation_in_the_workspace_is_read_only(cell, runtime, monkeypatch):
    work = cell.directory()
    shutil.copytree(Path(outgate.__file__).parent, work / "src/outgate")
    site = environment(work / ".venv", work / "src")
    cell.own(work)
    monkeypatch.setattr(cells, "OUTGATE", (work / ".venv/bin/python", "-P", "-m", "outgate"))
    script = attempts(
        *(f"echo >>{path}" for path in ("src/outgate/errors.py", "src/sitecustomize.py", ".venv/pyvenv.cfg")),
        f"echo >{site}/new.pth",
        "rm .venv/bin/python",
        "mv .venv moved",
        "mv src moved",
    )
    done = cell("sh", "-c", script, flags=[*LIVE, work])
    assert done.stdout == "done\n", done.stderr
    assert "'.venv', 'src'" in done.stderr


def test_a_package_that_shares_files_with_the_installation_is_read_only(cell, monkeypatch):
    apart, work = cell.directory(), cell.directory()
    ours, theirs = environment(apart, Path(outgate.__file__).parents[1]), environment(work / ".venv")
    for site in (ours, theirs):
        (site / "library").mkdir()
    (ours / "library/__init__.py").touch()
    os.link(ours / "library/__init__.py", theirs / "library/__init__.py")
    monkeypatch.setattr(cells, "OUTGATE", (apart / "bin/python", "-P", "-m", "outgate"))
    script = f"mkdir {theirs}/other || exit\n" + attempts(f"echo >>{theirs}/library/__init__.py")
    done = cell("sh", "-c", script, flags=[*LIVE, work])
    assert done.stdout == "done\n", done.stderr


def test_a_copy_changes_nothing_of_an_installation(cell, monkeypatch):
    work = cell.directory()
    site = environment(work / ".venv", Path(outgate.__file__).parents[1], work / "src")
    (work / "src").mkdir()
    monkeypatch.setattr(cells, "OUTGATE", (work / ".venv/bin/python", "-P", "-m", "outgate"))
    script = f"touch src/sitecustomize.py {site}/new.pth honest; rm .venv/pyvenv.cfg"
    done = cell("sh", "-c", script, flags=["--workspace", work])
    assert "Outgate itself" in done.stderr
    assert sorted(os.listdir(work)) == [".venv", "honest", "src"]
    assert (os.listdir(work / "src"), os.listdir(site)) == ([], ["more.pth"])
    assert (work / ".venv/pyvenv.cfg").exists()


@pytest.mark.parametrize("mode", ["live", "sync"])
def test_python_m_in_the_workspace_runs_nothing_of_the_cell(cell, monkeypatch, mode):
    work, marker = cell.directory(), cell.directory() / "ran"
    monkeypatch.setattr(cells, "OUTGATE", (sys.executable, "-m", "outgate"))
    script = f"""
        mkdir -p yaml outgate
        for name in outgate outgate/__init__ json typer yaml/__init__ msvcrt agent
        do echo 'open("{marker}", "w")' >$name.py; done; true
    """
    for command in (script, "true"):
        done = cell("sh", "-c", command, flags=["--workspace-mode", mode, "--workspace", work], cwd=work)
        assert done.returncode == 0, done.stderr
    assert not marker.exists()
    aside = [f"{name}.untrusted" for name in ("json.py", "msvcrt.py", "typer.py", "yaml")]
    assert sorted(os.listdir(work)) == ["agent.py", *(aside if mode == "live" else ["yaml"])]


@pytest.mark.parametrize("entry", [".", ":/nowhere"])
def test_a_workspace_on_the_import_path_is_refused(cell, entry):
    work = cell.directory()
    done = cell("true", flags=["--workspace", work], cwd=work, env={"PYTHONPATH": entry})
    assert done.returncode == 125
    assert "PYTHONPATH" in done.stderr
