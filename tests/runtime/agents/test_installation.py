"""Where a profile finds its program, and how little of the host comes with it."""

import os
import pwd
import shutil

import pytest

from outgate.base.errors import OutgateError
from outgate.runtime.agents.installation import find
from outgate.runtime.agents.profiles import Profile
from tests.runtime.agents.installs import link, package, write

PROFILE = Profile("tool", program="lab-tool", marker="top.json", install="get lab-tool")
SHELL = "#!/bin/sh\n"


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("SUDO_USER", raising=False)
    return tmp_path


def in_prefix(prefix, script=SHELL):
    link(prefix / "bin/lab-tool", package(prefix / "lib/node_modules", "@a/tool", script))
    return prefix / "lib/node_modules/@a/tool"


@pytest.mark.parametrize(
    "prefix", [".npm-global", ".local", "own prefix", ".volta/tools/image/packages/@a/t"]
)
def test_of_an_npm_prefix_only_the_package_is_taken(home, prefix):
    write(home / ".npmrc", "fund=false\r\nprefix=${HOME}/own prefix\r\n")
    link(home / ".local/share/bin/lab-tool", write(home / "volta-shim", ""))
    top = in_prefix(home / prefix)
    assert find(PROFILE).read_only == (top,)


def test_the_newest_version_under_nvm_comes_with_its_own_node(home):
    for version in ("v9.11.2", "v22.1.0"):
        prefix = home / ".nvm/versions/node" / version
        top, node = in_prefix(prefix, "#!/usr/bin/env node\n"), write(prefix / "bin/node", "")
    assert find(PROFILE).read_only == (node, top)


def test_a_native_installers_links(home):
    file = write(home / ".local/share/tool/versions/2.0", "")
    link(home / ".local/bin/lab-tool", file)
    assert find(PROFILE).read_only == (file,)
    write(file.parent.parent / "top.json", "")
    assert find(PROFILE).read_only == (file.parent.parent,)


def test_under_sudo_the_callers_home_is_searched(home, monkeypatch):
    file = write(home / "caller/.local/bin/lab-tool", "")
    monkeypatch.setenv("SUDO_USER", "caller")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(
        pwd, "getpwnam", lambda name: pwd.struct_passwd([name, "", 1, 1, "", str(home / name), ""])
    )
    assert find(PROFILE).program == file


def test_nothing_is_taken_from_the_workspace(home, monkeypatch):
    link(home / "work/bin/lab-tool", write(home / "private/script", SHELL))
    monkeypatch.setenv("PATH", f"{home}/work/bin")
    assert find(PROFILE).read_only == (home / "private/script",)
    with pytest.raises(OutgateError, match=r"not found outside the workspace.*get lab-tool"):
        find(PROFILE, [home / "work"])


def test_a_dependency_that_is_linked_to_the_workspace_brings_nothing(home):
    tool = in_prefix(home / ".local")
    write(tool / "package.json", '{"dependencies": {"linked": "1"}}')
    link(tool / "node_modules/linked", home / "work")  # as `npm link` does
    write(home / "work/package.json", '{"dependencies": {"planted": "1"}}')
    link(home / "work/node_modules/planted", write(home / "private/package.json", "{}").parent)
    assert home / "private" in find(PROFILE).read_only
    assert find(PROFILE, [home / "work"]).read_only == (tool,)


@pytest.mark.needs("node")
def test_a_linked_store_and_a_node_of_the_users_own_run_in_a_cell(cell):
    home = cell.directory({"secret": "x", "tool.yaml": "version: 1\nprogram: lab-tool\nargs: [first]"})
    pnpm = home / ".local/share/pnpm"
    store = pnpm / "global/5/node_modules/.pnpm"
    script = f"""#!/usr/bin/env node
        const fs = require("fs");
        let access = "writable";
        try {{ fs.writeFileSync(__filename, "") }} catch (error) {{ access = error.code }}
        console.log(require("part"), process.env.OWN, ...process.argv.slice(2), access);
        console.log(fs.readdirSync("{home}").join());
    """
    tool = package(store / "tool@1/node_modules", "tool", script, ["part", "absent", "../../.."])
    part = package(store / "part@1/node_modules", "part", "module.exports = 'part'")
    link(store / "tool@1/node_modules/part", part.parent)
    link(store.parent / "tool", tool.parent)
    write(pnpm / "lab-tool", f'{SHELL}  exec node  "$basedir/global/5/node_modules/tool/index.js" "$@"\n')
    write(home / ".nvm/versions/node/v1/bin/node", f'{SHELL}OWN=own exec {shutil.which("node")} "$@"')
    env = {"HOME": str(home), "PATH": f"{home}/.nvm/versions/node/v1/bin:{os.environ['PATH']}"}
    done = cell("--second", flags=["--agent", home / "tool.yaml"], env=env)
    assert done.stdout.splitlines() == ["part own first --second EROFS", ".local,.nvm"], done.stderr
