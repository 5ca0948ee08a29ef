"""The flags that an error names for a command which the cell lacks. Each test then uses them."""

import os
import shlex
import subprocess
import sys

import pytest

from tests.runtime.agents.installs import link, package, write


def with_suggested_flags(cell, *argv, flags=(), status=127, **options):
    """The flags, and what the command prints with them."""
    failed = cell(*argv, flags=["--quiet", *flags], **options)
    assert (failed.returncode, failed.result["failure"]) == (status, "task"), failed.stderr
    named = shlex.split(failed.stderr.partition(" add: ")[2])
    done = cell(*argv, flags=[*flags, *named], **options)
    assert done.returncode == 0, (named, done.stderr)
    return named, done.stdout


def with_path(*directories):
    return {"PATH": ":".join([*map(str, directories), os.environ["PATH"]])}


def environment(directory, home):
    """A virtual environment with one module, whose Python is reached through a link in `home`."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", directory], check=True)
    (directory / "bin/python").unlink()
    (directory / "bin/python").symlink_to(link(home / "pythons/python3", os.path.realpath(sys.executable)))
    write(next(directory.glob("lib/*/site-packages")) / "own.py", "print('own')")
    return directory / "bin"


def test_a_linked_program_in_the_home(cell, runtime):
    home = cell.directory()
    tool = link(home / "my bin/lab-tool", write(home / "share/tool-1", "#!/bin/sh\necho ran"))
    assert with_suggested_flags(cell, "lab-tool", env=with_path(tool.parent)) == (
        ["--ro", str(tool)],
        "ran\n",
    )


@pytest.mark.parametrize("name", [".venv/bin/python", "python3"])
def test_a_virtual_environment_in_the_workspace(cell, name):
    workspace = cell.directory()
    env = with_path(environment(workspace / ".venv", cell.directory()))
    assert (
        with_suggested_flags(cell, name, "-m", "own", flags=["--workspace", workspace], env=env)[1] == "own\n"
    )


def test_a_tool_with_an_environment_of_its_own(cell):
    home = cell.directory()
    directory = environment(home / "tools/one", home)
    tool = link(home / "bin/lab-tool", write(directory / "lab-tool", f"#!{directory}/python\nimport own"))
    named, output = with_suggested_flags(cell, "lab-tool", env=with_path(tool.parent))
    assert (output, str(directory.parent) in named, str(home) in named) == ("own\n", True, False)


def test_a_script_whose_interpreter_is_looked_up(cell):
    home, workspace = cell.directory(), cell.directory()
    runner = link(home / "bin/lab-runner", package(home / "lib/node_modules", "r", "#!/bin/sh\necho $1"))
    write(workspace / "script", "#!/usr/bin/env lab-runner\n")
    flags, env = ["--workspace", workspace], with_path(runner.parent)
    named, output = with_suggested_flags(cell, "./script", flags=flags, status=126, env=env)
    assert (named[1::2], output) == ([f"{home}/lib/node_modules/r", str(runner)], "./script\n")


def test_a_planted_link_gets_no_private_file_named(cell):
    workspace, key = cell.directory(), write(cell.directory() / "key", "private", 0o600)
    link(workspace / "tool", key)
    write(workspace / "script", f"#!{key}\n")
    for name in ("./tool", "./script"):
        done = cell(name, flags=["--workspace", workspace])
        assert done.returncode in (126, 127) and " add: " not in done.stderr
