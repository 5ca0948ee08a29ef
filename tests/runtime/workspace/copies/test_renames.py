"""A cell renames directories that its copy took from the host, which overlayfs alone refuses."""

import json

import pytest

FILES = {
    "a/one": "1",
    "a/deep/er/two": "2",
    "b/three": "3",
    "c/inner/four": "4",
    "d/five": "5",
    "e/six": "6",
    "full/seven": "7",
    "covered/secret/key": "hidden",
    "covered/eight": "8",
}
STEPS = """
import errno, json, os, sys

def refusal(old, new):
    try:
        os.rename(old, new)
    except OSError as error:
        return errno.errorcode[error.errno]

top = os.getcwd()
os.listdir("a/deep/er")
with open("a/one", "a") as still_open:
    os.rename("a", "moved")
    still_open.write("+")
open("moved/deep/er/new", "w").close()
os.mkdir("a")
os.rename(top + "/b/", top + "/moved/b")
os.symlink(top + "/c", "link")
os.rename("link/inner", "inner")
os.chdir("moved")
os.rename("../d", "d")
os.chdir(top)
os.rename("moved", "twice")
print(json.dumps({
    "refused": [refusal("e", "full"), refusal("missing", "x"), bool(refusal("covered", "bare"))],
    "files": {
        os.path.join(above, name)[2:]: open(os.path.join(above, name)).read()
        for above, _, names in os.walk(".") for name in names
    },
    "closed": [oct(os.stat("twice/deep").st_mode), os.stat("twice/deep").st_uid == os.getuid()],
    "link": os.readlink("twice/outside"),
    "time": os.stat("twice/b/three").st_mtime,
}))
"""


@pytest.mark.needs("python3")
@pytest.mark.parametrize("runtime", ["gvisor", "namespace", "namespace-user"], indirect=True)
def test_directories_of_the_host_are_renamed(cell, runtime):
    workspace = cell.directory(FILES)
    (workspace / "a/outside").symlink_to("/etc")
    (workspace / "a/deep").chmod(0o550)
    cell.own(workspace)
    flags = ["--workspace", workspace, "--workspace-mode=review", "--hide", workspace / "covered/secret"]
    done = cell("/usr/bin/python3", "-c", STEPS, flags=flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        "refused": ["ENOTEMPTY", "ENOENT", True],
        "files": {
            "twice/one": "1+",
            "twice/deep/er/two": "2",
            "twice/deep/er/new": "",
            "twice/b/three": "3",
            "inner/four": "4",
            "twice/d/five": "5",
            "e/six": "6",
            "full/seven": "7",
            "covered/eight": "8",
        },
        "closed": ["0o40550", True],
        "link": "/etc",
        "time": (workspace / "b/three").stat().st_mtime,
    }
    assert {path: (workspace / path).read_text() for path in FILES} == FILES
