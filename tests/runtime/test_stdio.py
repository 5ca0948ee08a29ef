"""A cell's standard streams behave as any command's."""

import os
import signal
import subprocess

import pytest

from tests.lab.waiting import DEADLINE


def test_large_binary_data_passes_and_the_streams_can_be_reopened(cell, runtime):
    data = os.urandom(5_000_000)
    done = cell("sh", "-c", "cat /dev/stdin > /dev/stdout; echo said > /dev/stderr", input=data, flags=["-q"])
    assert (done.returncode, done.stderr) == (0, b"said\n")
    assert done.stdout == data


def test_a_reader_that_leaves_ends_the_writer(cell, runtime):
    process = cell.start("yes", flags=["--quiet"])
    assert process.stdout.readline() == "y\n"
    process.stdout.close()
    assert process.wait(DEADLINE) == 128 + signal.SIGPIPE
    assert process.stderr.read() == ""


def test_a_file_on_stdin_cannot_be_changed_and_keeps_what_was_not_read(cell, runtime):
    path = cell.directory({"input": "one\ntwo\n"}) / "input"
    path.chmod(0o666)
    script = "read line; echo $line; chmod 600 /proc/self/fd/0; test -f /proc/self/fd/0 && echo file"
    with path.open("rb", buffering=0) as file:
        assert cell("sh", "-c", script, stdin=file).stdout == "one\n"
        assert file.read() == b"two\n"
    assert path.stat().st_mode & 0o777 == 0o666


def test_a_pipe_on_stdin_keeps_what_was_not_read_and_takes_nothing_from_the_cell(cell):
    reader, writer = os.pipe()
    os.write(writer, b"one\ntwo\n")
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert cell("sh", "-c", "read line; echo $line", stdin=pipe).stdout == "one\n"
        cell("sh", "-c", "timeout 0.2 sh -c 'echo planted > /proc/self/fd/0'", stdin=pipe)
        assert pipe.read() == b"two\n"


def test_an_inherited_directory_is_no_way_out(cell):
    directory = os.open(cell.directory({"secret": "x"}), os.O_RDONLY)
    done = cell("cat", f"/proc/self/fd/{directory}/secret", pass_fds=[directory])
    os.close(directory)
    assert (done.returncode, done.stdout) == (1, "")


def test_joined_streams_keep_their_order(cell):
    done = cell("sh", "-c", "for n in $(seq 200); do echo a; echo b >&2; done", stderr=subprocess.STDOUT)
    assert done.stdout == "a\nb\n" * 200


def test_joined_streams_both_block(cell, runtime):
    code = "import os; print(os.get_blocking(1), os.get_blocking(2))"
    assert cell("python3", "-c", code, flags=["-q"], stderr=subprocess.STDOUT).stdout == "True True\n"


def test_closed_streams_are_empty(cell):
    done = cell("sh", "-c", "cat; echo lost; exit 4", preexec_fn=lambda: os.closerange(0, 3))
    assert done.returncode == done.result["command_status"] == 4


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_output_that_cannot_be_written_fails_the_run(cell):
    with open("/dev/full", "wb") as full:
        done = cell("echo", "lost", stdout=full)
    assert done.returncode == 1
    assert "No space left" in done.stderr
