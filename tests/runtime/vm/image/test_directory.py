import json
import os

import pytest

from outgate.runtime.spec import CannotStart
from outgate.runtime.vm.image.directory import FILES, open_image

GOOD = {
    "version": 1,
    **FILES,
    "env": {},
    "root_type": "ext4",
    "kernel_release": "6",
    "arch": os.uname().machine,
}


@pytest.fixture
def directory(tmp_path):
    (directory := tmp_path / "image").mkdir()
    for name in (*FILES.values(), "../secret"):
        (directory / name).write_text("x")
    (directory / "link").symlink_to("../secret")
    (directory / "image.json").write_text(json.dumps(GOOD))
    assert open_image(directory).root == directory / "root.img"
    return directory


@pytest.mark.parametrize(
    "change",
    [
        {"version": 2},
        {"root": "../secret"},
        {"root": "link"},
        {"root": "absent"},
        {"kernel": 5},
        {"arch": "vax"},
        {"root_type": "ext4 init=/x"},
        {"env": {"A": 1}},
        {"env": []},
    ],
    ids=str,
)
def test_a_wrong_manifest_is_refused_with_the_fix(directory, change):
    (directory / "image.json").write_text(json.dumps(GOOD | change))
    with pytest.raises(CannotStart, match="outgate image build"):
        open_image(directory)


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff", b"[" * 100_000], ids=len)
def test_what_is_no_manifest_is_refused(directory, content):
    (directory / "image.json").write_bytes(content)
    with pytest.raises(CannotStart, match="does not describe"):
        open_image(directory)
