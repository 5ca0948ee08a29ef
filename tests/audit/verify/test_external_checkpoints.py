import hashlib
import json
import random

import pytest

from outgate.audit.events import Kind
from outgate.audit.formats import Format, render
from outgate.audit.journal.checkpoints import Checkpoint
from outgate.audit.journal.writer import Journal
from outgate.audit.verify.external_checkpoints import read_external_checkpoints
from outgate.base.errors import OutgateError
from tests.audit.journals import having, segments, whole_events
from tests.audit.verify.signed import KEY, OTHER_KEY, only_fault, rechained, rows, store, verify, write


def body(text):
    return json.loads(text) if text.startswith("{") else text


WRAPPERS = {
    "bare": lambda texts: "\n".join(texts),
    "syslog": lambda texts: "".join(
        f"{len(text) + 60} <134>1 2026-03-04T05:06:07.123456+01:00 gate outgate 77 - - {text}\n"
        for text in texts
    ),
    "hec": lambda texts: "".join(json.dumps({"time": 1767268800.5, "event": body(text)}) for text in texts),
    "splunk export": lambda texts: "\n".join(json.dumps({"result": {"_raw": text}}) for text in texts),
    "elasticsearch": lambda texts: json.dumps(
        {"hits": [{"_source": body(text)} for text in texts]}, indent=2
    ),
}


def stated(directory):
    return {
        Checkpoint.signed_in(one, KEY.public_key())
        for one in having(whole_events(directory), kind="checkpoint")
    }


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("format", Format)
def test_checkpoints_are_found_in_every_format_and_wrapper(directory, tmp_path, monkeypatch, format, wrapper):
    monkeypatch.setattr("outgate.audit.verify.external_checkpoints._BLOCK", 3001)
    write(directory)
    texts = [render(event | {"machine": "gate"}, format).decode() for event in whole_events(directory)]
    (path := tmp_path / "siem").write_text(WRAPPERS[wrapper](texts))
    assert read_external_checkpoints(path, KEY.public_key()) == (stated(directory), 0)


def test_only_the_signature_is_trusted(directory, tmp_path):
    write(directory)
    first, second, *_ = having(whole_events(directory), kind="checkpoint")
    columns = ",".join(str(first[name]) for name in ("time", "stream", "covers", "hash", "signature"))
    (path := tmp_path / "siem").write_text(f"{columns}\n{json.dumps(second | {'covers': 9999})}\n")
    assert read_external_checkpoints(path, KEY.public_key()) == (
        {Checkpoint.signed_in(first, KEY.public_key())},
        1,
    )
    with pytest.raises(OutgateError, match="holds no checkpoint signed by"):
        read_external_checkpoints(path, OTHER_KEY.public_key())


def test_a_cut_tail(directory):
    write(directory)
    lines, known = rows(directory), stated(directory)
    assert verify(directory, known).intact
    for kept in random.Random(1).sample(range(1, len(lines) - 1), 20):
        store(directory, lines[:kept])
        assert verify(directory).intact
        last = lines[kept - 1]
        assert only_fault(directory, known) == ("cut_tail", kept + 1, last.file, last.number + 1)


@pytest.mark.parametrize("kept", [10, -3])
def test_a_cut_tail_that_passes_for_a_crash(directory, kept):
    stream = write(directory)
    lines, known = rows(directory)[:kept], stated(directory)
    store(directory, lines)
    (directory / f"{stream}.lock").touch()
    write(directory, 0)
    assert verify(directory).intact
    assert only_fault(directory, known) == (
        "cut_tail",
        len(lines) + 1,
        f"{stream}-{len(lines) + 1:012}.jsonl",
        1,
    )


def test_a_deleted_stream_unless_retention_took_it(directory):
    stream = write(directory)
    last, known = rows(directory)[-1], stated(directory)
    for path in segments(directory):
        path.unlink()
    assert only_fault(directory, known) == ("deleted_stream", 1, None, None)
    journal = Journal(directory, key=KEY)
    record = {"through": last.event["seq"], "hash": hashlib.sha256(last.content).hexdigest()}
    journal.append(Kind.JOURNAL, None, {"action": "pruned", "pruned_stream": stream, **record})
    journal.close()
    assert verify(directory, known).intact


def test_a_stream_rewritten_with_the_key(directory):
    stream = write(directory, 3)
    lines, known = rows(directory), stated(directory)
    forged = rechained([*lines[:3], lines[3].changed(verdict="allow"), lines[4]])
    end = Checkpoint(stream, 5, hashlib.sha256(forged[-1].content).hexdigest(), lines[4].event["time"], True)
    store(directory, [*forged, *map(lines[4].holding, end.sign(KEY))])
    assert verify(directory).intact
    (fault,) = verify(directory, known).faults
    assert fault.kind == "rewritten"
    assert "Events 3 to 6 " in fault.detail
