"""Journal lines, and the formats in which they leave."""

import json
import re

from outgate.audit.formats import Format, render
from outgate.audit.journal import encoding
from outgate.audit.sinks.settings import SinkSettings, SinkType
from outgate.audit.sinks.syslog import message
from outgate.base.errors import OutgateError
from tests.audit.formats.samples import SAMPLES, stored
from tests.audit.formats.standards import read
from tests.fuzz.target import target

_SYSLOG = re.compile(rb"<\d{1,3}>1 [!-~]{1,32} [!-~]{1,255} outgate - [!-~]{1,32} - [ -~]+")
_TEXTS = ("host", "path", "method", "detail", "source", "address", "machine", "tool", "executable", "user")


def _check_formats(event):
    for format in Format:
        line = render(event, format)
        assert line.isascii() and line.decode().isprintable()
        sent = message(event, SinkSettings("s", SinkType.SYSLOG, format, max_message=700))
        assert sent is None or (len(sent) <= 700 and _SYSLOG.fullmatch(sent))


@target(
    *map(encoding.encode, SAMPLES.values()),
    words=b'null true [] {} [[1]] -1 1e308 99999999999999999999 \\u2028 "cut":1, "count":2, "verdict":[1],',
)
def journal_line(data):
    try:
        event = encoding.decode(data)
    except OutgateError:  # of a later release
        return False
    if event is None:
        return False
    line = encoding.encode(event)
    assert line.isascii() and line[:-1].decode().isprintable() and len(line) <= encoding.MAX_LINE
    again = json.loads(line)
    assert again == event or "cut" in again or max(map(len, event)) > 64  # no name of ours is so long
    _check_formats(event)
    return True


@target(
    b"a.test\0/a=b\\ c|d\0GET\0one\r\ntwo CEF:0|x\0::1\0203.0.113.9\0gate",
    b"\x1b[2J\xff\xe2\x80\xae \0 " + b"=" * 1100,
    words=b"\0 CEF: \\ = | \r \xc2\x85 \xe2\x80\xa8 %eth0 ::ffff: 0x7f",
)
def event_text(data):
    """A cell's text in an event's fields stays in those fields."""
    texts = dict(zip(_TEXTS, data.decode(errors="surrogateescape").split("\0"), strict=False))
    event = encoding.decode(
        encoding.encode(stored("request", verdict="deny", reason="host_not_allowed", **texts))
    )
    _check_formats(event)
    assert read(render(event, Format.JSON), "json") == event
    read(render(event, Format.ECS), "ecs")
    line = render(event, Format.CEF)
    _, extension = read(line, "cef")
    assert line.count(b"CEF:") == 1 and (extension["act"], extension["outcome"]) == ("deny", "failure")
    if re.fullmatch(r"[!-~]([ -~\r\n]{0,1000}[!-~])?", path := texts.get("path", "")) and "CEF:" not in path:
        assert extension["request"] == path
    return True
