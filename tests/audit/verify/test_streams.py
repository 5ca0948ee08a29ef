"""What the writer signs, and what a journal shows: crashes, retention, forged streams, a wrong key."""

import hashlib
import time
import tracemalloc

import pytest

from outgate.audit.events import Kind
from outgate.audit.journal.checkpoints import MAX_UNSIGNED, Checkpoint
from outgate.audit.journal.writer import Journal
from outgate.audit.verify import verify_journal
from tests.audit.journals import DENY, NOON, having, run_writer, segments, whole_events
from tests.audit.verify.signed import KEY, OTHER_KEY, only_fault, rechained, rows, store, verify, write

CRASH = """
from tests.audit.verify.signed import KEY
journal = Journal(directory, key=KEY, clock=lambda: 10**18)
for _ in range(7):
    journal.append(Kind.CONNECT, "s1", ALLOW)
os._exit(0)
"""


def pruning(stream, last):
    hash = hashlib.sha256(last.content).hexdigest()
    return {"action": "pruned", "pruned_stream": stream, "through": last.event["seq"], "hash": hash}


def test_a_closed_stream_is_signed_to_its_end_and_every_so_many_events(directory):
    write(directory, 2500, segment_bytes=1 << 24, clock=lambda: 10**18)
    events, result = whole_events(directory), verify(directory)
    assert [event["seq"] for event in having(events, kind="checkpoint")] == [2, 1003, 2004, 2505]
    assert events[-1]["action"] == "closed"
    assert (result.intact, result.events, result.streams, result.unsigned_tail) == (True, 2506, 1, 0)


def test_a_live_tail_is_counted_until_the_timer_signs_it_and_idling_adds_nothing(directory, open_journal):
    now, looks = [NOON], []
    journal = open_journal(key=KEY, clock=lambda: looks.append(1) or now[0] * 10**9)

    def let_the_timer_run(seconds):
        now[0] += seconds
        wanted, deadline = len(looks) + 3, time.monotonic() + 30
        while len(looks) < wanted and time.monotonic() < deadline:
            time.sleep(0.01)

    for _ in range(3):
        journal.append(Kind.CONNECT, "s1", DENY)
    let_the_timer_run(0)
    result = verify(directory)
    assert (result.intact, result.unsigned_tail, result.endless) == (True, 3, ())
    for _ in range(3):
        let_the_timer_run(6)
        result = verify(directory)
        assert (result.intact, result.unsigned_tail, result.events) == (True, 0, 6)


def test_a_recovery_says_what_it_signs_unseen(directory):
    run_writer(directory, CRASH)
    with segments(directory)[0].open("ab") as file:
        file.write(b'{"v":1,"torn')
    assert (verify(directory).intact, verify(directory).unsigned_tail) == (True, 7)
    write(directory, 0)
    result = verify(directory)
    assert (result.intact, result.unsigned_tail, result.signed_by_recovery) == (True, 0, 7)
    assert having(whole_events(directory), action="recovered")[0]["unsigned"] == 7


def test_a_recovery_does_not_launder_a_forged_stream(directory):
    stream = write(directory, 5, key=None)
    store(directory, rows(directory)[:-1])
    (directory / f"{stream}.lock").touch()
    write(directory, 0)
    assert having(whole_events(directory), action="recovered")[0]["unsigned"] == 6
    assert only_fault(directory)[:2] == ("stripped", 1)


def test_a_tail_longer_than_any_writer_leaves_is_damage(directory):
    write(directory, 1)
    lines = rows(directory)
    store(directory, rechained(lines[:2] + [lines[2]] * MAX_UNSIGNED))
    result = verify(directory)
    assert (result.intact, result.unsigned_tail, len(result.endless)) == (True, MAX_UNSIGNED, 1)
    store(directory, rechained(lines[:2] + [lines[2]] * (MAX_UNSIGNED + 1)))
    assert only_fault(directory) == ("stripped", *lines[2].place)


def test_a_stream_cannot_be_closed_early(directory):
    write(directory)
    lines = rows(directory)
    store(directory, rechained([*lines[:2], lines[2].holding(lines[-1].content)]))
    assert only_fault(directory) == ("stripped", *lines[2].place)


@pytest.mark.parametrize("signed", [True, False])
def test_only_a_signed_prune_record_excuses_a_removed_start(directory, tmp_path, signed):
    stream = write(directory)
    lines, (first, second, third, *_) = rows(directory), segments(directory)
    record = pruning(stream, [row for row in lines if row.file == first.name][-1])
    if signed:
        journal = Journal(directory, key=KEY)
        journal.append(Kind.JOURNAL, None, record)
        journal.close()
    else:  # planted in a dead stream's tail, for the recovery to sign
        run_writer(dead := tmp_path / "dead", CRASH)
        tail = rows(dead)
        store(dead, [*tail[:-1], tail[-1].changed(kind="journal", **record)])
        write(dead, 0)
        for path in segments(dead):
            path.rename(directory / path.name)
    assert verify(directory).intact  # the record is written before the segment goes
    first.unlink()
    if signed:
        assert verify(directory).intact
        second.unlink()
        assert only_fault(directory) == ("removed_start", record["through"] + 1, third.name, 1)
    else:
        assert only_fault(directory) == ("removed_start", 1, second.name, 1)


@pytest.mark.parametrize(("key", "kind"), [(OTHER_KEY, "forged_stream"), (None, "unsigned_stream")])
def test_a_forged_stream(directory, key, kind):
    write(directory)
    forged = write(directory, key=key)
    assert [(fault.kind, fault.stream) for fault in verify(directory).faults] == [(kind, forged)]


def test_a_stream_copied_under_a_new_name(directory):
    stream, name = write(directory), "20200101T000000Z-00000000"
    lines = rows(directory)
    store(directory, lines + rechained([row.changed(stream=name) for row in lines]))
    assert stream != name
    assert [(fault.kind, fault.stream) for fault in verify(directory).faults] == [("forged_stream", name)]


def test_an_empty_segment_does_not_stand_in_for_a_deleted_stream(directory):
    stream = write(directory)
    external = Checkpoint.signed_in(rows(directory)[-2].event, KEY.public_key())
    store(directory, [])
    (directory / (name := f"{stream}-000000009999.jsonl")).touch()
    assert only_fault(directory, [external]) == only_fault(directory) == ("removed_start", 1, name, 1)


def test_a_wrong_key(directory):
    write(directory)
    assert [fault.kind for fault in verify_journal(directory, OTHER_KEY.public_key()).faults] == ["wrong_key"]


def test_a_stray_file(directory):
    write(directory)
    (directory / "extra.jsonl").write_text("{}\n")
    assert only_fault(directory) == ("stray_file", None, "extra.jsonl", None)


def test_memory_does_not_grow_with_the_journal(tmp_path):
    def peak(events):
        write(directory := tmp_path / str(events), events, segment_bytes=1 << 20, clock=lambda: 10**18)
        tracemalloc.start()
        try:
            assert verify(directory).intact
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.3 * peak(2_000)
