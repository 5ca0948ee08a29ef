import itertools
import json
import socket
import tracemalloc

import pytest

from outgate.audit.events import Kind, time_text
from outgate.audit.journal import files
from outgate.audit.journal.encoding import MAX_LINE
from outgate.audit.journal.files import StreamLock
from outgate.audit.journal.reader import Reader, latest
from outgate.audit.journal.writer import Journal
from tests.audit.journals import ALLOW, NOON, having, run_writer, segments, ticking, whole_events, writer


def numbers(events):
    return [event["n"] for event in events if "n" in event]


def undamaged(damage):
    pytest.fail(str(damage))


@pytest.fixture
def interleaved(directory):
    """Events numbered 0 to 59, in three closed streams of several segments each."""
    clock = ticking()
    journals = [Journal(directory, clock=clock, segment_bytes=1500) for _ in range(3)]
    for n in range(60):
        journals[n * n % 7 % 3].append(Kind.DNS, "a", ALLOW | {"n": n})
    for journal in journals:
        journal.close()


@pytest.fixture
def one_stream(open_journal, directory):
    journal = open_journal()
    for n in range(5):
        journal.append(Kind.DNS, "a", ALLOW | {"n": n})
    journal.close()
    return segments(directory)[0]


def test_streams_are_merged_by_time_and_name_their_machine(directory, interleaved):
    events = list(Reader(directory, undamaged).read())
    assert numbers(events) == list(range(60))
    assert len(having(events, machine=socket.gethostname())) == len(whole_events(directory))


@pytest.mark.parametrize("taken", [0, 1, 7, 30, 61, 1000])
def test_reading_goes_on_from_a_stored_position(directory, interleaved, taken):
    everything = list(Reader(directory, undamaged).read())
    reader = Reader(directory, undamaged)
    first = list(itertools.islice(reader.read(), taken))
    position = json.loads(json.dumps(reader.position))
    assert first + list(Reader(directory, undamaged, position).read()) == everything
    assert first + list(reader.read()) == everything


def test_since_passes_over_old_segments_only(directory, interleaved):
    since = having(whole_events(directory), n=45)[0]["time"]
    found = numbers(Reader(directory, undamaged, since=since).read())
    assert found[-15:] == list(range(45, 60))
    assert 0 not in found
    assert not list(Reader(directory, undamaged, since=time_text((NOON + 9999) * 1000)).read())


def test_later_reads_find_new_lines_segments_and_streams(open_journal, directory):
    reader = Reader(directory, undamaged)
    assert not list(reader.read())
    first = open_journal(segment_bytes=1000)
    for n in range(12):
        (open_journal() if n % 4 == 3 else first).append(Kind.DNS, "a", {"n": n})
        assert numbers(reader.read()) == [n]
    assert not list(reader.read())


def test_a_busy_writer_is_followed_without_a_miss(directory):
    code = """
        journal = Journal(directory, segment_bytes=50_000)
        for n in range(20_000):
            journal.append(Kind.DNS, "a", {"n": n})
        journal.close()
    """
    with writer(directory, code):
        events = Reader(directory, undamaged).tail(lambda: None)
        seen = numbers(itertools.takewhile(lambda event: event.get("action") != "closed", events))
    assert seen == list(range(20_000))


def test_a_partial_line_waits_while_its_writer_lives(directory, one_stream):
    content, damage = one_stream.read_bytes(), []
    cut = content.index(b'"n":3')
    one_stream.write_bytes(content[:cut])
    lock = StreamLock(directory, one_stream.name.rpartition("-")[0])
    reader = Reader(directory, damage.append)
    assert (numbers(reader.read()), damage) == ([0, 1, 2], [])
    lock.release(closed=False)
    assert list(reader.read()) == list(reader.read()) == []
    assert [(found.line, found.problem) for found in damage] == [(5, "the last line is torn")]
    one_stream.write_bytes(content)
    assert numbers(reader.read()) == [3, 4]


@pytest.mark.parametrize(
    ("change", "line", "problem", "left"),
    [
        (lambda line: b"", 4, "event 4 is missing", [0, 1, 3, 4]),
        (lambda line: line * 2, 5, "event 4 is out of order or repeated", [0, 1, 2, 2, 3, 4]),
        (lambda line: line.replace(b"allow", b"deny"), 5, "hash chain breaks", [0, 1, 2, 3, 4]),
        (lambda line: b"\xff\x00{\n", 4, "not an event", [0, 1, 3, 4]),
        (lambda line: b"[]\n" + line, 4, "not an event", [0, 1, 2, 3, 4]),
        (lambda line: b"x" * MAX_LINE + line, 4, "not an event", [0, 1, 2, 3, 4]),
    ],
)
def test_damage_is_reported_and_the_rest_is_read(directory, one_stream, change, line, problem, left):
    lines, damage = one_stream.read_bytes().splitlines(keepends=True), []
    one_stream.write_bytes(b"".join([*lines[:3], change(lines[3]), *lines[4:]]))
    assert numbers(Reader(directory, damage.append).read()) == left
    (found,) = damage
    assert (found.path, found.line) == (one_stream, line)
    assert problem in found.problem


@pytest.mark.parametrize(
    ("index", "problem"),
    [(0, "events 1 to 2 are missing"), (1, "3 to 4 are missing"), (-1, "without being closed")],
)
def test_a_missing_segment_is_reported(open_journal, directory, index, problem):
    journal = open_journal(segment_bytes=1000)
    for _ in range(4):
        journal.append(Kind.DNS, "a", {"path": "x" * 1000})
    journal.close()
    segments(directory)[index].rename(directory / "renamed.jsonl")
    by_reader, by_latest = [], []
    list(Reader(directory, by_reader.append).read())
    latest(directory, by_latest.append, 1000, bool)
    assert by_reader == by_latest
    stray, gap = by_reader
    assert "not named as a segment" in stray.problem
    assert problem in gap.problem


def test_latest_reads_only_the_newest_segments(directory, interleaved, monkeypatch):
    read_whole, read_lines = set(), files.read_lines
    monkeypatch.setattr(files, "last_event", lambda path: json.loads(path.read_bytes().splitlines()[-1]))
    monkeypatch.setattr(files, "read_lines", lambda path, at: read_whole.add(path) or read_lines(path, at))
    events, end = latest(directory, undamaged, 5, lambda event: event.get("n", 1) % 2 == 0)
    assert numbers(events) == [50, 52, 54, 56, 58]
    assert 0 < len(read_whole) < len(segments(directory)) / 2
    assert not list(Reader(directory, undamaged, end).read())


def test_memory_does_not_grow_with_the_events(open_journal, directory):
    journal = open_journal()
    for n in range(10_000):
        journal.append(Kind.DNS, "a", ALLOW | {"n": n})
    tracemalloc.start()
    try:
        assert sum(1 for _ in Reader(directory, undamaged).read()) == 10_001
        assert tracemalloc.get_traced_memory()[1] < 500_000 < segments(directory)[0].stat().st_size / 5
    finally:
        tracemalloc.stop()


def test_more_streams_than_descriptors_can_be_merged(directory):
    code = """
        import resource
        from outgate.audit.journal.reader import Reader
        for journal in [Journal(directory) for _ in range(30)]:
            journal.close()
        resource.setrlimit(resource.RLIMIT_NOFILE, (10, 10))
        print(len(list(Reader(directory, sys.exit).read())))
    """
    assert run_writer(directory, code) == "60\n"
