"""Each kind of change, at seeded random places and at both ends of a real journal, must be named exactly."""

import hashlib
import random
from itertools import pairwise

import pytest

from tests.audit.verify.signed import only_fault, rechained, rows, store, verify, write


@pytest.fixture
def lines(directory):
    write(directory)
    assert verify(directory).intact
    return rows(directory)


def places(lines, seed, count=30):
    last = len(lines) - 1
    return [0, 1, 2, last - 2, last - 1, last, *random.Random(seed).sample(range(last), count)]


@pytest.mark.parametrize(
    "fields",
    [
        {"host": "good.example.com"},
        {"time": "2020-01-01T00:00:00.000Z"},
        {"id": "0" * 20},
        {"kind": "dns"},
        {"seq": 9999},
        {"seq": 0},
        {"prev": "f" * 64},
        {"stream": "20200101T000000Z-00000000"},
        {"v": 2},
    ],
    ids=str,
)
def test_an_edited_field(directory, lines, fields):
    for at in places(lines, str(fields), 12):
        store(directory, [*lines[:at], lines[at].changed(**fields), *lines[at + 1 :]])
        assert only_fault(directory) == ("edited", *lines[at].place)


def test_any_changed_byte(directory, lines):
    chance = random.Random(1)
    for at in places(lines, 1, 60):
        content = bytearray(lines[at].content)
        content[chance.randrange(len(content) - 1)] ^= 1 << chance.randrange(8)
        store(directory, [*lines[:at], lines[at].holding(bytes(content)), *lines[at + 1 :]])
        assert only_fault(directory) == ("edited", *lines[at].place), content


@pytest.mark.parametrize("count", [1, 3])
def test_removed_events(directory, lines, count):
    for at in places(lines, count):
        if at + count >= len(lines) and at < len(lines) - 1:
            continue  # a cut tail
        store(directory, lines[:at] + lines[at + count :])
        seq, file, number = lines[at].place
        if at + count < len(lines) and lines[at + count].file != file:
            file, number = lines[at + count].file, 1
        assert only_fault(directory) == ("removed", seq, file, number)


@pytest.mark.parametrize("how", ["neighbours", "swap", "later", "earlier"])
def test_reordered_events(directory, lines, how):
    chance = random.Random(how)
    for at in places(lines, how):
        if at == len(lines) - 1:
            continue
        other = at + 1 if how == "neighbours" else chance.randrange(at + 1, len(lines))
        contents = [row.content for row in lines]
        if how == "later":
            contents.insert(other, contents.pop(at))
        elif how == "earlier":
            contents.insert(at, contents.pop(other))
        else:
            contents[at], contents[other] = contents[other], contents[at]
        store(directory, [row.holding(content) for row, content in zip(lines, contents, strict=True)])
        assert only_fault(directory) == ("reordered", *lines[at].place)


@pytest.mark.parametrize("what", ["garbage", "replay", "foreign", "chained", "three chained"])
def test_inserted_events(directory, lines, what):
    chance, model = random.Random(what), lines[3]
    for at in places(lines, what):
        if what == "garbage":
            added = [b"hello\n"]
        elif what == "replay":
            added = [chance.choice([row for row in lines if row is not lines[at] and row.number > 1]).content]
        elif what == "foreign":
            added = [model.changed(seq=9999, prev="a" * 64).content]
        else:
            added, prev = [], lines[at].event["prev"]
            for seq in range(at + 1, at + (2 if what == "chained" else 4)):
                added.append(model.changed(seq=seq, prev=prev, host="forged.test").content)
                prev = hashlib.sha256(added[-1]).hexdigest()
        store(directory, [*lines[:at], *map(lines[at].holding, added), *lines[at:]])
        assert only_fault(directory) == ("inserted", *lines[at].place)


@pytest.mark.parametrize("tail", [b"half a line", None])
def test_a_line_after_the_end(directory, lines, tail):
    last = lines[-1]
    chained = lines[3].changed(seq=len(lines) + 1, prev=hashlib.sha256(last.content).hexdigest())
    store(directory, [*lines, last.holding(tail or chained.content)])
    assert only_fault(directory) == ("inserted", len(lines) + 1, last.file, last.number + 1)


@pytest.mark.parametrize("how", ["edit", "remove", "insert"])
def test_a_recomputed_chain_is_located_between_two_checkpoints(directory, lines, how):
    decisions = [at for at, row in enumerate(lines) if row.event["kind"] == "connect"]
    for at in random.Random(how).sample(decisions, 12):
        forged = lines[at].changed(verdict="allow")
        middle = {"edit": [forged], "remove": [], "insert": [forged, lines[at]]}[how]
        store(directory, rechained([*lines[:at], *middle, *lines[at + 1 :]]))
        marks = [row.event["seq"] for row in lines if row.event["kind"] == "checkpoint"]
        before = max(seq for seq in marks if seq <= at)
        after = min(seq for seq in marks if seq > at) + len(middle) - 1
        (fault,) = verify(directory).faults
        assert (fault.kind, fault.seq) == ("recomputed", before + 1)
        assert f"Events {before + 1} to {after} " in fault.detail


def test_stripped_checkpoints(directory, lines):
    marks = [at for at, row in enumerate(lines) if row.event["kind"] == "checkpoint"]
    for kept in marks[:-1]:
        store(directory, rechained([row for at, row in enumerate(lines) if at <= kept or at not in marks]))
        assert only_fault(directory) == ("stripped", *lines[kept + 1].place)
    store(directory, rechained([row for at, row in enumerate(lines) if at not in marks]))
    assert only_fault(directory) == ("unsigned_stream", *lines[0].place)


def test_removed_segments(directory, lines):
    heads = [row for row in lines if row.number == 1]
    assert len(heads) > 3
    for gone, following in pairwise(heads):
        store(directory, [row for row in lines if row.file != gone.file])
        kind = "removed_start" if gone is heads[0] else "removed"
        assert only_fault(directory) == (kind, gone.event["seq"], following.file, 1)


def test_swapped_segments(directory, lines):
    heads = [row for row in lines if row.number == 1]
    for seed in range(6):
        one, two = (heads[at] for at in sorted(random.Random(seed).sample(range(len(heads)), 2)))
        store(directory, lines)
        first, second = (directory / one.file).read_bytes(), (directory / two.file).read_bytes()
        (directory / one.file).write_bytes(second)
        (directory / two.file).write_bytes(first)
        assert only_fault(directory) == ("swapped_segment", *one.place)
