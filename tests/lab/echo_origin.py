"""An origin that echoes credentials, on every name that a test points at `ADDRESS`.

It echoes the request's Authorization and X-Api-Key, in the forms of `said`.

/plain  /chunked           with a length, or a few bytes at a time; also in a header
/gzip  /deflate  /br  /zstd  compressed whatever the client accepts
/sse                       an event at once, and one more after `release()`
/keep                      stores it, and answers "kept"
/kept                      what this name stored, between two long fillers; it honours Range
/away?to=URL               a redirect
"""

import asyncio
import base64
import functools
import gzip
import json
import threading
import zlib
from urllib.parse import quote

import brotli
from backports import zstd

from tests.lab.origin import Origin

ADDRESS = "203.0.113.71"
FILLER = b"0123456 filler\n" * 400
CODINGS = {"gzip": gzip.compress, "deflate": zlib.compress, "br": brotli.compress, "zstd": zstd.compress}


def said(text):
    forms = [
        text,
        quote(text, safe=""),
        base64.b64encode(b"got " + text.encode()).decode(),
        text.encode().hex(),
    ]
    return json.dumps({"seen": forms}).replace("/", "\\/").encode()


class EchoOrigin(Origin):
    def __init__(self, world, ca):
        super().__init__(world, ca, ADDRESS)
        self.reset()

    def reset(self):
        super().reset()
        self._released, self._kept = threading.Event(), {}

    def release(self):
        self._released.set()

    async def respond(self, request, reply):
        text = " ".join(filter(None, map(request.header, ("authorization", "x-api-key"))))
        body, page = said(text), request.path[1:]
        if page in CODINGS:
            await reply.whole(CODINGS[page](body), headers={"content-encoding": page})
        elif page == "chunked":
            await reply.start(200, {})
            for at in range(0, len(body), 7):
                await reply.write(body[at : at + 7])
            await reply.write(b"", more=False)
        elif page == "sse":
            released = self._released
            await reply.start(200, {"content-type": "text/event-stream"})
            await reply.write(b"data: %s\n\n" % body)
            while not released.is_set():
                await asyncio.sleep(0.01)
            await reply.write(b"data: last\n\n", more=False)
        elif page == "keep":
            self._kept[request.header("host")] = text.encode()
            await reply.whole(b"kept")
        elif page == "kept":
            await _serve_range(
                FILLER + self._kept[request.header("host")] + FILLER, request.header("range"), reply
            )
        elif page == "away":
            await reply.whole(b"", 302, {"location": request.query["to"]})
        else:
            status = int(request.query.get("status", 200))
            await reply.whole(body, status, {"x-seen": text or "nothing", "set-cookie": "visit=1"})


async def _serve_range(whole, wanted, reply):
    if wanted is None:
        return await reply.whole(whole)
    first, _, last = wanted.removeprefix("bytes=").partition("-")
    start = int(first) if first else max(len(whole) - int(last), 0)
    part = whole[start : int(last) + 1 if first and last else None]
    if not part:
        return await reply.whole(b"", 416, {"content-range": f"bytes */{len(whole)}"})
    return await reply.whole(
        part, 206, {"content-range": f"bytes {start}-{start + len(part) - 1}/{len(whole)}"}
    )


_started = functools.cache(lambda lab: EchoOrigin(lab.world, lab.ca))


def echo_origin(lab, *names):
    """The lab's one echoing origin, with nothing recorded."""
    origin = _started(lab)
    origin.reset()
    for name in names:
        lab.dns.set(name, ADDRESS)
    return origin
