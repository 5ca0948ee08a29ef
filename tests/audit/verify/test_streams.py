"""What the writer signs, and what a whole folder shows: crashes, retention, forged streams, a wrong key."""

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
journal = Journal(folder, key=KEY, clock=lambda: 10**18)
for _ in range(7):
    journal.append(Kind.CONNECT, "s1", ALLOW)
os._exit(0)
"""


def pruning(stream, last):
    hash = hashlib.sha256(last.content).hexdigest()
    return {"action": "pruned", "pruned_stream": stream, "through": last.event["seq"], "hash": hash}


def test_a_closed_stream_is_signed_to_its_end_and_every_so_many_events(folder):
    write(folder, 2500, segment_bytes=1 << 24, clock=lambda: 10**18)
    events, result = whole_events(folder), verify(folder)
    assert [event["seq"] for event in having(events, kind="checkpoint")] == [2, 1003, 2004, 2505]
    assert events[-1]["action"] == "closed"
    assert (result.intact, result.events, result.streams, result.unsigned_tail) == (True, 2506, 1, 0)


def test_a_live_tail_is_counted_until_the_timer_signs_it_and_idling_adds_nothing(folder, open_journal):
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
    result = verify(folder)
    assert (result.intact, result.unsigned_tail, result.endless) == (True, 3, ())
    for _ in range(3):
        let_the_timer_run(6)
        result = verify(folder)
        assert (result.intact, result.unsigned_tail, result.events) == (True, 0, 6)


def test_a_recovery_says_what_it_signs_unseen(folder):
    run_writer(folder, CRASH)
    with segments(folder)[0].open("ab") as file:
        file.write(b'{"v":1,"torn')
    assert (verify(folder).intact, verify(folder).unsigned_tail) == (True, 7)
    write(folder, 0)
    result = verify(folder)
    assert (result.intact, result.unsigned_tail, result.signed_by_recovery) == (True, 0, 7)
    assert having(whole_events(folder), action="recovered")[0]["unsigned"] == 7


def test_a_recovery_does_not_launder_a_forged_stream(folder):
    stream = write(folder, 5, key=None)
    store(folder, rows(folder)[:-1])
    (folder / f"{stream}.lock").touch()
    write(folder, 0)
    assert having(whole_events(folder), action="recovered")[0]["unsigned"] == 6
    assert only_fault(folder)[:2] == ("stripped", 1)


def test_a_tail_longer_than_any_writer_leaves_is_damage(folder):
    write(folder, 1)
    lines = rows(folder)
    store(folder, rechained(lines[:2] + [lines[2]] * MAX_UNSIGNED))
    result = verify(folder)
    assert (result.intact, result.unsigned_tail, len(result.endless)) == (True, MAX_UNSIGNED, 1)
    store(folder, rechained(lines[:2] + [lines[2]] * (MAX_UNSIGNED + 1)))
    assert only_fault(folder) == ("stripped", *lines[2].place)


def test_a_stream_cannot_be_closed_early(folder):
    write(folder)
    lines = rows(folder)
    store(folder, rechained([*lines[:2], lines[2].holding(lines[-1].content)]))
    assert only_fault(folder) == ("stripped", *lines[2].place)


@pytest.mark.parametrize("signed", [True, False])
def test_only_a_signed_account_excuses_a_removed_start(folder, tmp_path, signed):
    stream = write(folder)
    lines, (first, second, third, *_) = rows(folder), segments(folder)
    account = pruning(stream, [row for row in lines if row.file == first.name][-1])
    if signed:
        journal = Journal(folder, key=KEY)
        journal.append(Kind.JOURNAL, None, account)
        journal.close()
    else:  # planted in a dead stream's tail, for the recovery to sign
        run_writer(dead := tmp_path / "dead", CRASH)
        tail = rows(dead)
        store(dead, [*tail[:-1], tail[-1].changed(kind="journal", **account)])
        write(dead, 0)
        for path in segments(dead):
            path.rename(folder / path.name)
    assert verify(folder).intact  # the account is written before the segment goes
    first.unlink()
    if signed:
        assert verify(folder).intact
        second.unlink()
        assert only_fault(folder) == ("removed_start", account["through"] + 1, third.name, 1)
    else:
        assert only_fault(folder) == ("removed_start", 1, second.name, 1)


@pytest.mark.parametrize(("key", "kind"), [(OTHER_KEY, "forged_stream"), (None, "unsigned_stream")])
def test_a_forged_stream(folder, key, kind):
    write(folder)
    forged = write(folder, key=key)
    assert [(fault.kind, fault.stream) for fault in verify(folder).faults] == [(kind, forged)]


def test_a_stream_copied_under_a_new_name(folder):
    stream, name = write(folder), "20200101T000000Z-00000000"
    lines = rows(folder)
    store(folder, lines + rechained([row.changed(stream=name) for row in lines]))
    assert stream != name
    assert [(fault.kind, fault.stream) for fault in verify(folder).faults] == [("forged_stream", name)]


def test_an_empty_segment_does_not_stand_in_for_a_deleted_stream(folder):
    stream = write(folder)
    witness = Checkpoint.signed_in(rows(folder)[-2].event, KEY.public_key())
    store(folder, [])
    (folder / (name := f"{stream}-000000009999.jsonl")).touch()
    assert only_fault(folder, [witness]) == only_fault(folder) == ("removed_start", 1, name, 1)


def test_a_wrong_key(folder):
    write(folder)
    assert [fault.kind for fault in verify_journal(folder, OTHER_KEY.public_key()).faults] == ["wrong_key"]


def test_a_stray_file(folder):
    write(folder)
    (folder / "extra.jsonl").write_text("{}\n")
    assert only_fault(folder) == ("stray_file", None, "extra.jsonl", None)


def test_memory_does_not_grow_with_the_journal(tmp_path):
    def peak(events):
        write(folder := tmp_path / str(events), events, segment_bytes=1 << 20, clock=lambda: 10**18)
        tracemalloc.start()
        try:
            assert verify(folder).intact
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(12_000) < 1.3 * peak(2_000)
