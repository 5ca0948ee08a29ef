import hashlib
import json
import random

import pytest

from outgate.audit.events import Kind
from outgate.audit.formats import Format, render
from outgate.audit.journal.checkpoints import Checkpoint
from outgate.audit.journal.writer import Journal
from outgate.audit.verify.external_checkpoints import read_witnesses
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


def stated(folder):
    return {
        Checkpoint.signed_in(one, KEY.public_key()) for one in having(whole_events(folder), kind="checkpoint")
    }


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("format", Format)
def test_checkpoints_are_found_in_every_format_and_wrapper(folder, tmp_path, monkeypatch, format, wrapper):
    monkeypatch.setattr("outgate.audit.verify.external_checkpoints._BLOCK", 3001)
    write(folder)
    texts = [render(event | {"machine": "gate"}, format).decode() for event in whole_events(folder)]
    (path := tmp_path / "siem").write_text(WRAPPERS[wrapper](texts))
    assert read_witnesses(path, KEY.public_key()) == (stated(folder), 0)


def test_only_the_signature_is_trusted(folder, tmp_path):
    write(folder)
    first, second, *_ = having(whole_events(folder), kind="checkpoint")
    columns = ",".join(str(first[name]) for name in ("time", "stream", "covers", "hash", "signature"))
    (path := tmp_path / "siem").write_text(f"{columns}\n{json.dumps(second | {'covers': 9999})}\n")
    assert read_witnesses(path, KEY.public_key()) == ({Checkpoint.signed_in(first, KEY.public_key())}, 1)
    with pytest.raises(OutgateError, match="holds no checkpoint signed by"):
        read_witnesses(path, OTHER_KEY.public_key())


def test_a_cut_tail(folder):
    write(folder)
    lines, known = rows(folder), stated(folder)
    assert verify(folder, known).intact
    for kept in random.Random(1).sample(range(1, len(lines) - 1), 20):
        store(folder, lines[:kept])
        assert verify(folder).intact
        last = lines[kept - 1]
        assert only_fault(folder, known) == ("cut_tail", kept + 1, last.file, last.number + 1)


@pytest.mark.parametrize("kept", [10, -3])
def test_a_cut_tail_that_passes_for_a_crash(folder, kept):
    stream = write(folder)
    lines, known = rows(folder)[:kept], stated(folder)
    store(folder, lines)
    (folder / f"{stream}.lock").touch()
    write(folder, 0)
    assert verify(folder).intact
    assert only_fault(folder, known) == (
        "cut_tail",
        len(lines) + 1,
        f"{stream}-{len(lines) + 1:012}.jsonl",
        1,
    )


def test_a_deleted_stream_unless_retention_took_it(folder):
    stream = write(folder)
    last, known = rows(folder)[-1], stated(folder)
    for path in segments(folder):
        path.unlink()
    assert only_fault(folder, known) == ("deleted_stream", 1, None, None)
    journal = Journal(folder, key=KEY)
    account = {"through": last.event["seq"], "hash": hashlib.sha256(last.content).hexdigest()}
    journal.append(Kind.JOURNAL, None, {"action": "pruned", "pruned_stream": stream, **account})
    journal.close()
    assert verify(folder, known).intact


def test_a_stream_rewritten_with_the_key(folder):
    stream = write(folder, 3)
    lines, known = rows(folder), stated(folder)
    forged = rechained([*lines[:3], lines[3].changed(verdict="allow"), lines[4]])
    end = Checkpoint(stream, 5, hashlib.sha256(forged[-1].content).hexdigest(), lines[4].event["time"], True)
    store(folder, [*forged, *map(lines[4].holding, end.sign(KEY))])
    assert verify(folder).intact
    (fault,) = verify(folder, known).faults
    assert fault.kind == "rewritten"
    assert "Events 3 to 6 " in fault.detail
