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


def test_an_event_is_in_the_file_when_append_returns(open_journal, folder):
    journal = open_journal(clock=lambda: NOON * 10**9 + 7_000_000)
    id = journal.append(Kind.DNS, None, DENY)
    header, event = whole_events(folder)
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


def test_fields_cannot_replace_the_journals_own(open_journal, folder):
    open_journal().append(Kind.DNS, "a", {"seq": 9, "prev": "x", "session": "b", "host": "\ud800\n" * 9999})
    assert having(whole_events(folder), session="a", cut=["host"])


def test_the_chain_runs_across_private_segments(open_journal, folder):
    journal = open_journal(segment_bytes=2000)
    with ThreadPoolExecutor(4) as threads:
        ids = set(threads.map(lambda _: journal.append(Kind.DNS, "a", ALLOW), range(200)))
    journal.close()
    assert {event["id"] for event in having(whole_events(folder), kind="dns")} == ids
    assert len(ids) == 200
    assert len(segments(folder)) > 20
    assert sorted(folder.iterdir()) == segments(folder)
    assert {stat.S_IMODE(path.stat().st_mode) for path in segments(folder)} == {0o600}
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert all(path.stat().st_size < 2400 for path in segments(folder))


def test_full_segments_give_their_descriptors_back(open_journal):
    journal = open_journal(segment_bytes=1)
    before = len(os.listdir("/dev/fd"))
    for _ in range(30):
        journal.append(Kind.DNS, "a", ALLOW)
    wait_for(lambda: len(os.listdir("/dev/fd")) <= before + 1, "old segments to be closed")


def test_closing_ends_what_is_still_open(open_journal, folder):
    journal = open_journal()
    ended, unended = journal.append(Kind.CONNECT, "a", ALLOW), journal.append(Kind.REQUEST, "a", ALLOW)
    journal.append(Kind.CONNECT, "a", DENY)
    journal.append(Kind.END, "a", {"status": 200}, ended)
    journal.close()
    events = whole_events(folder)
    ends = [(end["id"], end["host"], end.get("interrupted")) for end in having(events, kind="end")]
    assert ends == [(ended, "api.example.com", None), (unended, "api.example.com", True)]
    assert events[-1]["action"] == "closed"
    with pytest.raises(AuditUnavailable, match="closed"):
        journal.append(Kind.DNS, "a", ALLOW)


def test_an_unusable_folder_stops_the_start(tmp_path):
    (tmp_path / "audit").write_text("")
    with pytest.raises(OutgateError, match=r"cannot be written.*--state-dir"):
        Journal(tmp_path / "audit")


def test_events_are_synced_in_the_background(open_journal, folder, monkeypatch):
    journal, synced_sizes = open_journal(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced_sizes.append(os.fstat(descriptor).st_size))
    journal.append(Kind.DNS, "a", ALLOW)
    wait_for(lambda: segments(folder)[0].stat().st_size in synced_sizes, "a sync")


def test_a_failed_sync_refuses_until_the_data_is_written_afresh(open_journal, folder, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, "Input/output error")

    journal = open_journal()
    with segments(folder)[0].open() as doubtful, monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        id = journal.append(Kind.DNS, "a", ALLOW)
        wait_for(lambda: not journal.available, "the sync to fail")
        with pytest.raises(AuditUnavailable, match="could not be synced"):
            journal.append(Kind.DNS, "a", ALLOW)
        patch.undo()
        wait_for(lambda: journal.available, "the journal to come back")
        assert os.fstat(doubtful.fileno()).st_nlink == 0
    _, kept, account = whole_events(folder)
    assert (kept["id"], account["action"], account["refused"]) == (id, "resumed", 1)


_OUTAGE = """
import json, resource
journal = Journal(folder, segment_bytes={segment_bytes})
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


def assert_outage_is_accounted_for(folder, output, cause):
    written, refused = json.loads(output)
    events = whole_events(folder)
    accounts = having(events, action="resumed")
    assert [event["id"] for event in having(events, kind="dns")] == written
    assert sum(account["refused"] for account in accounts) == refused > 0
    assert sum(account["lost"] for account in accounts) == 1
    assert os.strerror(cause) in accounts[0]["detail"]
    assert events[-1]["action"] == "closed"


@pytest.mark.parametrize(
    ("limit", "value", "segment_bytes", "cause"),
    [("RLIMIT_FSIZE", 5001, 10**6, errno.EFBIG), ("RLIMIT_NOFILE", 3, 2000, errno.EMFILE)],
)
def test_a_limit_refuses_while_it_lasts_and_leaves_no_gap(folder, limit, value, segment_bytes, cause):
    begin = (
        f"old = resource.getrlimit(resource.{limit}); resource.setrlimit(resource.{limit}, ({value}, old[1]))"
    )
    end = f"resource.setrlimit(resource.{limit}, old)"
    output = run_writer(folder, _OUTAGE.format(segment_bytes=segment_bytes, begin=begin, end=end, last=""))
    assert_outage_is_accounted_for(folder, output, cause)


@pytest.fixture
def small_disk(folder):
    """Runs a command with a 64 KiB file system at `folder`, seen by that command alone."""
    folder.mkdir(parents=True)
    wrapper = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k tmpfs "$0" && exec "$@"',
        str(folder),
    ]
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("needs user namespaces, to mount a small tmpfs")
    return wrapper


_COPY_OUT = "import shutil; shutil.copytree(folder, folder.parent / 'copy')"


@pytest.mark.parametrize("segment_bytes", [10**6, 4000])
def test_a_full_disk_refuses_while_it_lasts_and_leaves_no_gap(folder, small_disk, segment_bytes):
    begin, end = "(folder / 'ballast').write_bytes(bytes(40_000))", "(folder / 'ballast').unlink()"
    code = _OUTAGE.format(segment_bytes=segment_bytes, begin=begin, end=end, last=_COPY_OUT)
    output = run_writer(folder, code, wrapper=small_disk)
    assert_outage_is_accounted_for(folder.parent / "copy", output, errno.ENOSPC)


def test_deleting_the_segment_frees_a_full_disk_and_is_counted(folder, small_disk):
    end = "for path in folder.glob('*.jsonl'): path.unlink()"
    code = _OUTAGE.format(segment_bytes=10**6, begin="", end=end, last=_COPY_OUT)
    run_writer(folder, code, wrapper=small_disk)
    (segment,) = segments(folder.parent / "copy")
    header, account, *_ = map(json.loads, segment.read_text().splitlines())
    assert "no room to put it back" in account["detail"]
    assert account["lost"] >= header["seq"] - 1 > 100


@pytest.mark.parametrize(
    "remove",
    [
        lambda folder: segments(folder)[0].unlink(),
        lambda folder: folder.rename(folder.with_name("moved")),
        lambda folder: shutil.rmtree(folder.parent, ignore_errors=True),
    ],
    ids=["segment", "folder moved", "state directory"],
)
def test_a_removed_segment_is_put_back_whole(open_journal, folder, remove):
    journal = open_journal()
    ids = [journal.append(Kind.CONNECT, "a", ALLOW)]
    remove(folder)
    ids.append(journal.append(Kind.CONNECT, "a", ALLOW))
    wait_for(lambda: segments(folder) and journal.available, "the segment to be put back")
    wait_for(lambda: (folder / f"{journal.stream}.lock").exists(), "the lock to be put back")
    open_journal().close()  # must not take the stream for a dead one
    journal.close()
    events = whole_events(folder)
    assert [event["id"] for event in having(events, kind="connect")] == ids
    assert "put back" in having(events, action="resumed")[0]["detail"]
    assert not having(events, action="recovered")


def test_a_folder_that_cannot_be_put_back_refuses_until_it_can(open_journal, folder):
    journal = open_journal()
    id = journal.append(Kind.DNS, "a", ALLOW)
    with journal._mutex:  # or the folder could be put back between these two steps
        shutil.rmtree(folder)
        folder.write_text("")
    wait_for(lambda: not journal.available, "the fault to be seen")
    with pytest.raises(AuditUnavailable):
        journal.append(Kind.DNS, "a", ALLOW)
    folder.unlink()
    wait_for(lambda: journal.available, "the journal to come back without traffic")
    _, kept, account = whole_events(folder)
    assert (kept["id"], account["refused"]) == (id, 1)


def test_a_segment_cut_by_another_program_is_left_and_noted(open_journal, folder):
    journal = open_journal()
    os.truncate(segments(folder)[0], 10)
    wait_for(lambda: len(segments(folder)) == 2 and journal.available, "a new segment")
    assert "had 10 bytes" in segments(folder)[1].read_text()
