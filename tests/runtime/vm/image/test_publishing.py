import pytest

from outgate.base.errors import OutgateError
from outgate.runtime.vm.image.publishing import publish


def test_variables_too_large_to_read_back_leave_the_old_image(tmp_path):
    publish(out := tmp_path / "image", {"env": {"A": "old"}}, {}, print)
    with pytest.raises(OutgateError, match="Env is larger"):
        publish(out, {"env": {"A": "x" * (1 << 20)}}, {}, print)
    assert "old" in (out / "image.json").read_text()
