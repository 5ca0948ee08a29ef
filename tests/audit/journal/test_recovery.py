import contextlib
import json
import random
import signal
import time

import pytest

from outgate.audit.events import Kind
from outgate.audit.journal import files
from tests.audit.journals import ALLOW, having, run_writer, segments, whole_events, writer

KILLED = -signal.SIGKILL


def die_with_open_traffic(directory, segment_bytes=10**6):
    code = f"""
        journal = Journal(directory, segment_bytes={segment_bytes})
        for _ in range(20):
            journal.append(Kind.END, "a", {{}}, journal.append(Kind.CONNECT, "a", ALLOW))
        print(journal.append(Kind.CONNECT, "a", ALLOW))
        for _ in range(20):
            journal.append(Kind.DNS, "a", ALLOW)
            journal.append(Kind.CONNECT, "a", DENY)
        print(journal.append(Kind.REQUEST, "b", DENY | {{"verdict": "would_deny"}}), flush=True)
        os.kill(os.getpid(), 9)
    """
    return run_writer(directory, code, status=KILLED).split()


def tear(directory, content=b'{"v":1,"str\xff'):
    with segments(directory)[-1].open("ab") as file:
        file.write(content)


@pytest.fixture
def files_read(monkeypatch):
    paths, read_lines = set(), files.read_lines
    monkeypatch.setattr(files, "read_lines", lambda path: paths.add(path) or read_lines(path))
    return paths


def test_traffic_without_an_end_is_noted(open_journal, directory, files_read):
    connection, request = die_with_open_traffic(directory, segment_bytes=2000)
    first = segments(directory)[0]
    open_journal().close()
    events = whole_events(directory)
    ends = [(end["id"], end["session"], end["host"]) for end in having(events, kind="end", interrupted=True)]
    assert ends == [(connection, "a", "api.example.com"), (request, "b", "bad.example.org")]
    (note,) = having(events, action="recovered")
    assert note["unended"] == 2
    assert "torn_bytes" not in note
    assert files_read
    assert first not in files_read  # all its traffic had ended
    assert sorted(directory.iterdir()) == segments(directory)


def test_a_torn_line_is_quoted_and_removed(open_journal, directory):
    die_with_open_traffic(directory)
    tear(directory)
    open_journal().close()
    assert having(whole_events(directory), action="recovered", torn_bytes=12, torn_line='{"v":1,"str\xff')


@pytest.mark.parametrize("content", [b"", b'{"v":1', bytes(500)])
def test_a_segment_that_lost_its_content_with_the_power_is_replaced(open_journal, directory, content):
    connection, _ = die_with_open_traffic(directory, segment_bytes=2000)
    segments(directory)[-1].write_bytes(content)
    open_journal().close()
    assert having(whole_events(directory), id=connection, interrupted=True)


@pytest.mark.parametrize(("step", "call"), [("truncate", 1), ("write", 3), ("unlink", 2)])
def test_a_killed_recovery_is_finished_by_the_next(open_journal, directory, step, call):
    ids = die_with_open_traffic(directory)
    tear(directory)
    code = f"""
        real, calls = os.{step}, []
        def deadly(*args):
            calls.append(args)
            if len(calls) == {call}:
                os.kill(os.getpid(), 9)
            return real(*args)
        os.{step} = deadly
        Journal(directory)
    """
    run_writer(directory, code, status=KILLED)
    open_journal().close()
    events = whole_events(directory)
    assert [end["id"] for end in having(events, interrupted=True)] == ids
    assert len(having(events, torn_bytes=12)) == 1
    assert len(having(events, action="closed")) == 2


def test_live_and_closed_streams_are_not_read(open_journal, directory, files_read):
    open_journal().close()
    open_journal().append(Kind.CONNECT, "a", ALLOW)
    open_journal()
    assert not files_read
    assert not having(whole_events(directory), kind="end")


def test_a_dead_stream_of_a_newer_format_is_left_alone(open_journal, directory, caplog):
    die_with_open_traffic(directory)
    (segment,) = segments(directory)
    segment.write_bytes(newer := segment.read_bytes().replace(b'"v":1', b'"v":2'))
    open_journal().close()
    assert segment.read_bytes() == newer
    assert len(list(directory.glob("*.lock"))) == 1
    assert "format version 2" in caplog.text


def test_of_several_that_start_at_once_one_recovers(directory):
    ids = die_with_open_traffic(directory)
    with contextlib.ExitStack() as stack:
        code = "print(flush=True); sys.stdin.read(); Journal(directory).close()"
        starters = [stack.enter_context(writer(directory, code)) for _ in range(4)]
        for starter in starters:
            starter.stdout.readline()
        for starter in starters:
            starter.stdin.close()
    assert [starter.returncode for starter in starters] == [0] * 4
    events = whole_events(directory)
    assert [end["id"] for end in having(events, interrupted=True)] == ids
    assert len(having(events, action="recovered")) == 1


def test_nothing_acknowledged_is_lost_to_kill_9_at_random_moments(open_journal, directory):
    code = """
        import json
        print(flush=True)
        journal, unended = Journal(directory, segment_bytes=20_000), []
        for n in range(3000):
            unended.append(journal.append(Kind.CONNECT, "a", ALLOW | {"path": "é" * (n % 7 * 300)}))
            os.write(1, json.dumps(unended[-1]).encode() + b"\\n")
            if n % 5:
                journal.append(Kind.END, "a", {}, unended.pop(n % len(unended)))
        sys.stdin.read()
    """
    moments, acknowledged = random.Random(9), set()
    for turn in range(12):
        with writer(directory, code) as process:
            process.stdout.readline()
            if turn % 3:  # otherwise it may be killed while it opens, or recovers the one before
                acknowledged.add(json.loads(process.stdout.readline()))
            time.sleep(moments.uniform(0, 0.02))
            process.kill()
            acknowledged.update(map(json.loads, process.stdout))
    open_journal().close()
    events = whole_events(directory)
    decided = sorted(event["id"] for event in having(events, kind="connect"))
    assert acknowledged <= set(decided)
    assert sorted(event["id"] for event in having(events, kind="end")) == decided
    assert having(events, interrupted=True)
    assert len(having(events, action="closed")) == len(having(events, seq=1))
