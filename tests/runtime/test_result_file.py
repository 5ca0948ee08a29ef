from pathlib import Path

import pytest

from outgate.base.errors import OutgateError
from outgate.runtime.result import ResultFile


def test_a_directory_swapped_for_a_link_is_made_anew(tmp_path):
    for name in ("out", "elsewhere"):
        (tmp_path / name).mkdir()
    file = ResultFile(tmp_path / "out/result", [tmp_path])
    (tmp_path / "out").rmdir()
    (tmp_path / "out").symlink_to("elsewhere")
    file.write(b"true")
    assert (tmp_path / "out/result").read_bytes() == b"true"
    assert not any((tmp_path / "elsewhere").iterdir())


def test_a_planted_directory_does_not_keep_the_result_out(tmp_path):
    file = ResultFile(tmp_path / "result", [tmp_path])
    (tmp_path / "result/full").mkdir(parents=True)
    file.write(b"true")
    assert (tmp_path / "result").read_bytes() == b"true"


def test_a_link_is_followed_only_outside_the_workspace(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(OutgateError, match="link in the workspace"):
        ResultFile(tmp_path / "link/result", [tmp_path])
    ResultFile(tmp_path / "link/result", ()).write(b"true")
    assert (tmp_path / "real/result").exists()


@pytest.mark.parametrize("name", ["missing/result", ".", "/dev/fd/987654321"])
def test_an_unusable_path_is_refused_beforehand(tmp_path, name):
    with pytest.raises(OutgateError, match="choose another --result"):
        ResultFile(tmp_path / Path(name), ())
