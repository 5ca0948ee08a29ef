"""`outgate.run`."""

import subprocess
import sys

import psutil
import pytest

import outgate
from tests.lab import addresses
from tests.lab.waiting import wait_for

pytestmark = pytest.mark.needs("bwrap", "nft")


@pytest.fixture(autouse=True)
def in_the_lab(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("OUTGATE_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("OUTGATE_UPSTREAM_DNS", addresses.DNS)


def test_it_gives_the_streams_and_the_result(tmp_path, monkeypatch):
    (tmp_path / "outgate.py").write_text("raise SystemExit('planted')")
    monkeypatch.chdir(tmp_path)
    command = ["sh", "-c", "cat; curl -fs https://canary.test/"]
    result = outgate.run(command, runtime="namespace", timeout=60, input="in", capture_output=True)
    assert (result.exit_status, result.stdout, result.stderr, result.failure) == (22, b"in", b"", "policy")
    assert result.denials[0].host == "canary.test"
    assert result.usage.wall_seconds > 0


def test_a_bad_argument_raises():
    with pytest.raises(outgate.OutgateError, match="list of words"):
        outgate.run("ls -l")
    with pytest.raises(outgate.OutgateError, match="--allow"):
        outgate.run(["true"], allow=["a b"])


def test_the_cell_dies_with_the_caller():
    code = "import outgate; outgate.run(['sh', '-c', 'echo ready; sleep 100'], runtime='namespace')"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"ready\n"
        family = psutil.Process(caller.pid).children(recursive=True)
        caller.kill()
    wait_for(lambda: all(map(_ended, family)), "the run to end")


def _ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
