"""The host agent in its jail, whose files are the cell's and an image's."""

import json
import os
import subprocess
import sys

import pytest

from tests.lab.cells import ORDINARY

pytestmark = pytest.mark.needs(root=True)

JAILED = f"""
import json, os, sys
from types import SimpleNamespace
from outgate.runtime.spec import User
from outgate.runtime.vm.guest import wire
from outgate.runtime.vm.apply_changes import ChangeApplier
from outgate.runtime.vm.jail import enter_jail
from outgate.runtime.vm.packing import pack

user, nowhere = User({ORDINARY}, {ORDINARY}), open(os.devnull, "wb")
sys.path.insert(0, "/library")
enter_jail(sys.argv[1], user, os.open("/proc/self/ns/net", os.O_RDONLY))
"""

# What a guest sends after `chmod +r edited; echo new >>edited; mv moved there`.
CHANGES = """
stamps = pack(nowhere, "/work", user, 1 << 30)
applier = ChangeApplier("/work", SimpleNamespace(is_writable=bool), stamps, 9999, 99)
for kind, path in ((wire.FILE, b"edited"), (wire.FILE, b"there"), (wire.REMOVE, b"moved")):
    applier.take(kind, wire.ENTRY.pack(0o644, 0) + path)
    applier.take(wire.SEAL, b"")
print(json.dumps(applier.refused))
"""


def jailed(root, code):
    root.chmod(0o755)
    return subprocess.run([sys.executable, "-c", JAILED + code, root], capture_output=True, text=True)


def test_no_module_is_imported_from_the_jail(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/colorsys.py").write_text("print('the image runs on the host')")
    done = jailed(tmp_path, "import colorsys")
    assert done.stdout == "" and "No module named 'colorsys'" in done.stderr


def test_a_file_that_could_not_be_copied_in_is_neither_replaced_nor_removed(tmp_path):
    (work := tmp_path / "work").mkdir()
    os.chown(work, ORDINARY, ORDINARY)
    for name in ("edited", "moved"):
        (work / name).write_text("only copy")
        (work / name).chmod(0o600)
    done = jailed(tmp_path, CHANGES)
    assert [(work / name).read_text() for name in ("edited", "moved")] == ["only copy"] * 2, done.stderr
    refused = json.loads(done.stdout)
    assert set(refused) == {"edited", "moved"} and all("could not be read" in why for why in refused.values())
