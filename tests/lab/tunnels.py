"""A session's tunnel to the lab's origin, to be kept open while something happens to the session."""

import contextlib
import http.client
import ssl

from tests.lab.waiting import DEADLINE

TUNNELLED = "version: 1\nallow: [{host: origin.test, handling: tunnel}]"


@contextlib.contextmanager
def open_tunnel(gate, session):
    """Open a tunnel for a session, which must have the policy TUNNELLED."""
    context = ssl.create_default_context(cafile=gate._lab_roots["SSL_CERT_FILE"])
    client = http.client.HTTPSConnection(
        str(gate.proxy.address), gate.proxy.port, timeout=DEADLINE, context=context
    )
    client.set_tunnel("origin.test", 443, {"Proxy-Authorization": f"Bearer {session['token']}"})
    with contextlib.closing(client):
        client.connect()
        client.auto_open = False
        yield client


def works(tunnel):
    tunnel.request("GET", "/")
    return tunnel.getresponse().read() == b"hello"


def is_cut(tunnel):
    try:
        return not works(tunnel)
    except TimeoutError:
        raise
    except (OSError, http.client.HTTPException):
        return True
