import errno
import json
import os
import shutil
import socket
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from outgate.audit.events import Kind
from outgate.audit.journal.writer import AuditUnavailable, Journal
from outgate.base.errors import OutgateError
from tests.audit.journals import ALLOW, DENY, NOON, having, run_writer, segments, whole_events
from tests.lab.waiting import wait_for


def test_an_event_is_in_the_file_when_append_returns(open_journal, directory):
    journal = open_journal(clock=lambda: NOON * 10**9 + 7_000_000)
    id = journal.append(Kind.DNS, None, DENY)
    header, event = whole_events(directory)
    assert (header["action"], header["machine"], header["session"]) == ("opened", socket.gethostname(), None)
    del event["prev"]
    assert event == DENY | {
        "v": 1,
        "stream": journal.stream,
        "seq": 2,
        "time": "2026-01-01T12:00:00.007Z",
        "kind": "dns",
        "id": id,
        "session": None,
    }


def test_fields_cannot_replace_the_journals_own(open_journal, directory):
    open_journal().append(Kind.DNS, "a", {"seq": 9, "prev": "x", "session": "b", "host": "\ud800\n" * 9999})
    assert having(whole_events(directory), session="a", cut=["host"])


def test_the_chain_runs_across_private_segments(open_journal, directory):
    journal = open_journal(segment_bytes=2000)
    with ThreadPoolExecutor(4) as threads:
        ids = set(threads.map(lambda _: journal.append(Kind.DNS, "a", ALLOW), range(200)))
    journal.close()
    assert {event["id"] for event in having(whole_events(directory), kind="dns")} == ids
    assert len(ids) == 200
    assert len(segments(directory)) > 20
    assert sorted(directory.iterdir()) == segments(directory)
    assert {stat.S_IMODE(path.stat().st_mode) for path in segments(directory)} == {0o600}
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert all(path.stat().st_size < 2400 for path in segments(directory))


def test_full_segments_give_their_descriptors_back(open_journal):
    journal = open_journal(segment_bytes=1)
    before = len(os.listdir("/dev/fd"))
    for _ in range(30):
        journal.append(Kind.DNS, "a", ALLOW)
    wait_for(lambda: len(os.listdir("/dev/fd")) <= before + 1, "old segments to be closed")


def test_closing_ends_what_is_still_open(open_journal, directory):
    journal = open_journal()
    ended, unended = journal.append(Kind.CONNECT, "a", ALLOW), journal.append(Kind.REQUEST, "a", ALLOW)
    journal.append(Kind.CONNECT, "a", DENY)
    journal.append(Kind.END, "a", {"status": 200}, ended)
    journal.close()
    events = whole_events(directory)
    ends = [(end["id"], end["host"], end.get("interrupted")) for end in having(events, kind="end")]
    assert ends == [(ended, "api.example.com", None), (unended, "api.example.com", True)]
    assert events[-1]["action"] == "closed"
    with pytest.raises(AuditUnavailable, match="closed"):
        journal.append(Kind.DNS, "a", ALLOW)


def test_an_unusable_directory_stops_the_start(tmp_path):
    (tmp_path / "audit").write_text("")
    with pytest.raises(OutgateError, match=r"cannot be written.*--state-dir"):
        Journal(tmp_path / "audit")


def test_events_are_synced_in_the_background(open_journal, directory, monkeypatch):
    journal, synced_sizes = open_journal(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_sizes.append(os.fstat(descriptor).st_size))
    journal.append(Kind.DNS, "a", ALLOW)
    wait_for(lambda: segments(directory)[0].stat().st_size in synced_sizes, "a sync")


def test_a_failed_sync_refuses_until_the_data_is_written_afresh(open_journal, directory, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    journal = open_journal()
    with segments(directory)[0].open() as doubtful, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        id = journal.append(Kind.DNS, "a", ALLOW)
        wait_for(lambda: not journal.available, "the sync to fail")
        with pytest.raises(AuditUnavailable, match="could not be synced"):
            journal.append(Kind.DNS, "a", ALLOW)
        patch.undo()
        wait_for(lambda: journal.available, "the journal to come back")
        assert os.fstat(doubtful.fileno()).st_nlink == 0
    _, kept, resumed = whole_events(directory)
    assert (kept["id"], resumed["action"], resumed["refused"]) == (id, "resumed", 1)


_OUTAGE = """
import json, resource
journal = Journal(directory, segment_bytes={segment_bytes})
opened = journal.append(Kind.CONNECT, "a", ALLOW)
written, refused = [], 0
{begin}
for _ in range(400):
    try:
        written.append(journal.append(Kind.DNS, "a", ALLOW))
    except AuditUnavailable:
        refused += 1
try:
    journal.append(Kind.END, "a", {{"detail": "x" * 1000}}, opened)
except AuditUnavailable:
    pass
{end}
written.append(journal.append(Kind.DNS, "a", ALLOW))
journal.close()
print(json.dumps([written, refused]))
{last}
"""


def assert_outage_is_accounted_for(directory, output, cause):
    written, refused = json.loads(output)
    events = whole_events(directory)
    resumptions = having(events, action="resumed")
    assert [event["id"] for event in having(events, kind="dns")] == written
    assert sum(resumed["refused"] for resumed in resumptions) == refused > 0
    assert sum(resumed["lost"] for resumed in resumptions) == 1
    assert os.strerror(cause) in resumptions[0]["detail"]
    assert events[-1]["action"] == "closed"


@pytest.mark.parametrize(
    ("limit", "value", "segment_bytes", "cause"),
    [("RLIMIT_FSIZE", 5001, 10**6, errno.EFBIG), ("RLIMIT_NOFILE", 3, 2000, errno.EMFILE)],
)
def test_a_limit_refuses_while_it_lasts_and_leaves_no_gap(directory, limit, value, segment_bytes, cause):
    begin = (
        f"old = resource.getrlimit(resource.{limit}); resource.setrlimit(resource.{limit}, ({value}, old[1]))"
    )
    end = f"resource.setrlimit(resource.{limit}, old)"
    output = run_writer(directory, _OUTAGE.format(segment_bytes=segment_bytes, begin=begin, end=end, last=""))
    assert_outage_is_accounted_for(directory, output, cause)


@pytest.fixture
def small_disk(directory):
    """Runs a command with a 64 KiB file system at `directory`, seen by that command alone."""
    directory.mkdir(parents=True)
    wrapper = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@"',
        str(directory),
    ]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small tmpfs")
    return wrapper


_COPY_OUT = "import shutil; shutil.copytree(directory, directory.parent / 'copy')"


@pytest.mark.parametrize("segment_bytes", [10**6, 4000])
def test_a_full_disk_refuses_while_it_lasts_and_leaves_no_gap(directory, small_disk, segment_bytes):
    begin, end = "(directory / 'ballast').write_bytes(bytes(40_000))", "(directory / 'ballast').unlink()"
    code = _OUTAGE.format(segment_bytes=segment_bytes, begin=begin, end=end, last=_COPY_OUT)
    output = run_writer(directory, code, wrapper=small_disk)
    assert_outage_is_accounted_for(directory.parent / "copy", output, errno.ENOSPC)


def test_deleting_the_segment_frees_a_full_disk_and_is_counted(directory, small_disk):
    end = "for path in directory.glob('*.jsonl'): path.unlink()"
    code = _OUTAGE.format(segment_bytes=10**6, begin="", end=end, last=_COPY_OUT)
    run_writer(directory, code, wrapper=small_disk)
    (segment,) = segments(directory.parent / "copy")
    header, resumed, *_ = map(json.loads, segment.read_text().splitlines())
    assert "no space to put it back" in resumed["detail"]
    assert resumed["lost"] >= header["seq"] - 1 > 100


@pytest.mark.parametrize(
    "remove",
    [
        lambda directory: segments(directory)[0].unlink(),
        lambda directory: directory.rename(directory.with_name("moved")),
        lambda directory: shutil.rmtree(directory.parent, ignore_errors=True),
    ],
    ids=["segment", "directory moved", "state directory"],
)
def test_a_removed_segment_is_put_back_whole(open_journal, directory, remove):
    journal = open_journal()
    ids = [journal.append(Kind.CONNECT, "a", ALLOW)]
    remove(directory)
    ids.append(journal.append(Kind.CONNECT, "a", ALLOW))
    wait_for(lambda: segments(directory) and journal.available, "the segment to be put back")
    wait_for(lambda: (directory / f"{journal.stream}.lock").exists(), "the lock to be put back")
    open_journal().close()  # must not take the stream for a dead one
    journal.close()
    events = whole_events(directory)
    assert [event["id"] for event in having(events, kind="connect")] == ids
    assert "put back" in having(events, action="resumed")[0]["detail"]
    assert not having(events, action="recovered")


def test_a_directory_that_cannot_be_put_back_refuses_until_it_can(open_journal, directory):
    journal = open_journal()
    id = journal.append(Kind.DNS, "a", ALLOW)
    with journal._mutex:  # or the directory could be put back between these two steps
        shutil.rmtree(directory)
        directory.write_text("")
    wait_for(lambda: not journal.available, "the fault to be seen")
    with pytest.raises(AuditUnavailable):
        journal.append(Kind.DNS, "a", ALLOW)
    directory.unlink()
    wait_for(lambda: journal.available, "the journal to come back without traffic")
    _, kept, resumed = whole_events(directory)
    assert (kept["id"], resumed["refused"]) == (id, 1)


def test_a_segment_cut_by_another_program_is_left_and_noted(open_journal, directory):
    journal = open_journal()
    os.truncate(segments(directory)[0], 10)
    wait_for(lambda: len(segments(directory)) == 2 and journal.available, "a new segment")
    assert "had 10 bytes" in segments(directory)[1].read_text()
