import contextlib

import pytest

from tests.release.restored import Restored


@pytest.fixture
def restored(lab, tmp_path):
    """The SQLite state directory, before any of today's code has opened it."""
    with contextlib.closing(Restored(lab, tmp_path, "sqlite")) as old:
        yield old


@pytest.fixture(
    scope="module", params=["sqlite", pytest.param("valkey", marks=pytest.mark.needs("valkey-server"))]
)
def served(request, shared_lab, tmp_path_factory):
    """Each store under a running gateway. A test changes only sessions that no other test uses."""
    with contextlib.closing(Restored(shared_lab, tmp_path_factory.mktemp("release"), request.param)) as old:
        old.serve()
        yield old
