import json

import pytest

from outgate.proxy.body.body_buffer import HeldBody, Share, Spools
from outgate.proxy.http.messages import HttpRequest
from outgate.proxy.steps.field_names import MORE, field_names

FORM = "application/x-www-form-urlencoded"
MULTIPART = 'multipart/form-data; boundary="b"'


def part(name, value):
    return b'--b\r\nContent-Disposition: form-data; filename="f"; name="%s"\r\n\r\n%s\r\n' % (name, value)


CASES = {
    "json": ("application/json", b'{"a": "v", "b": [{"c": 1}, {"c": 2}]}', ("a", "b", "b.c")),
    "json as a form": (FORM, b'{"a": "v"}', ("a",)),
    "a form in json": (FORM, b'{"a": "&wipe=1&"}', ("a", MORE)),
    "two boundaries": ("multipart/form-data; xboundary=b; boundary=c", part(b"a", b""), ("a", MORE)),
    "a decoy name": (MULTIPART, part(b'a"; name="wipe', b"") + part(b"b", b""), ("a", "b", MORE)),
    "broken json": ("application/json", b'{"a": ', (MORE,)),
    "deep json": ("", b'{"a":' * 9 + b"1" + b"}" * 9, ("a", "a.a", "a.a.a", "a.a.a.a", MORE)),
    "endless json": ("", b"[" * 100_000, (MORE,)),
    "padded json": ("application/json", b" " * (1 << 20) + b'{"a": 1}', (MORE,)),
    "wide json": ("", json.dumps(dict.fromkeys(range(99))).encode(), (*map(str, range(64)), MORE)),
    "long name": ("", b'{"%s": 1}' % (b"n" * 999), ("n" * 99 + MORE,)),
    "form": (FORM, b"a=v&b%5B%5D=w&a=x&c=", ("a", "b[]", "c")),
    "text as a form": (FORM, b"hunter2", (MORE,)),
    "base64 as a form": (FORM, b"aHVudGVyMg==", (MORE,)),
    "multipart": (MULTIPART, part(b"a", b'name="v"') + part(b"b", b"") + b"--b--\r\n", ("a", "b")),
    "part at a boundary": (MULTIPART, part(b"a", bytes((1 << 20) - 80)) + part(b"b", b""), ("a", "b")),
    "many parts": (MULTIPART, part(b"a", b"") * 999, ("a", MORE)),
    "binary": ("image/png", b"a=b", ()),
}


@pytest.mark.parametrize("case", CASES)
async def test_names_without_values(tmp_path, case):
    kind, data, names = CASES[case]
    body = HeldBody(Share(Spools(tmp_path), "session"))
    body.append(data)
    try:
        request = HttpRequest(b"POST", b"/", ((b"content-type", kind.encode(errors="surrogateescape")),))
        assert await field_names(request, body) == names
    finally:
        body.close()
