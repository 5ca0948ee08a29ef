"""Gateways around one store, and a client of theirs."""

import base64
import http.client
from contextlib import closing, contextmanager

from tests.lab.waiting import DEADLINE

OPEN = "version: 1\nallow: [origin.test]"

_PATIENT = """
import time
real = time.time
time.time = lambda: real() + {clock}
from outgate.sessions import registry, store_health
from outgate.sessions.valkey import server
server.TIMEOUT_SECONDS = registry._TIMEOUT_SECONDS = store_health._CATCH_UP_SECONDS = {seconds}
"""


def write_config(directory, store):
    (path := directory / "fleet.yaml").write_text(f"version: 1\nstore: {store}\n")
    return path


def patient(directory, clock=0):
    """The environment of a gateway that takes no stall of this machine for an outage of the store.

    Its wall clock is off by `clock` seconds.
    """
    (site := directory / f"site{clock}").mkdir(exist_ok=True)
    (site / "sitecustomize.py").write_text(_PATIENT.format(clock=clock, seconds=DEADLINE))
    return {"PYTHONPATH": str(site)}


def create(gate, policy=OPEN, **fields):
    answer = gate.api("POST", "/v1/sessions", json={"policy": policy, **fields})
    assert answer.status_code == 201, answer.text
    return answer.json()


def revoke(gate, session):
    assert gate.api("DELETE", f"/v1/sessions/{session['id']}").status_code == 204


@contextmanager
def asking(gate, session, target="http://origin.test/", method="GET"):
    """A request that has been sent. `session` None is `default`."""
    headers = {}
    if session is not None:
        credentials = base64.b64encode(f"{session['id']}:{session['token']}".encode()).decode()
        headers["Proxy-Authorization"] = f"Basic {credentials}"
    with closing(http.client.HTTPConnection(str(gate.proxy.address), gate.proxy.port, DEADLINE)) as client:
        client.request(method, target, headers=headers)
        yield client


def answer_of(gate, session, target="http://origin.test/"):
    """None and no body if it is cut, as a request is that meets a revocation or an outage on its way."""
    try:
        with asking(gate, session, target) as client, client.getresponse() as response:
            return response.status, response.read().decode("latin-1")
    except (ConnectionError, http.client.HTTPException):
        return None, ""


def status(gate, session, target="http://origin.test/"):
    return answer_of(gate, session, target)[0]
