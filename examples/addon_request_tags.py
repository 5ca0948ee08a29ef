"""An addon that tags each request with its session, and refuses uploads of some media types.

    outgate serve --policy policy.yaml --addon examples/addon_request_tags.py \\
        --addon-option refuse_types=application/zip --addon-option refuse_types=application/x-tar

The tag lets your own services tell which sandbox called. The addon reads only headers, so every body streams.
It also runs in mitmdump, where it knows no session and sets no tag.
"""

import logging
from collections.abc import Sequence

from mitmproxy import ctx, http
from mitmproxy.addonmanager import Loader

TAG = "X-Sandbox-Session"


class RequestTags:
    def load(self, loader: Loader) -> None:
        loader.add_option("refuse_types", Sequence[str], [], "Media types that no request may declare.")

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        headers = flow.request.headers
        headers.pop(TAG, None)  # a sandbox must not choose its own tag
        if outgate := flow.metadata.get("outgate"):
            headers[TAG] = outgate["session"]
        declared = {value.partition(";")[0].strip().lower() for value in headers.get_all("content-type")}
        if refused := declared.intersection(map(str.lower, ctx.options.refuse_types)):
            logging.info("Refused %s for %s.", min(refused), flow.request.host)
            flow.kill()


addons = [RequestTags()]
