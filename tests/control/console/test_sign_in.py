import json
import subprocess

import pytest

from outgate.config.tokens import Actor, Role
from outgate.control.console import passes
from outgate.control.console.passes import Credential, Passes
from tests.control.calling import POLICY, TOKENS, api_gateway, fault
from tests.lab.gateway import OUTGATE


@pytest.fixture
def gate(lab):
    with api_gateway(lab) as gate:
        yield gate


def secret(gate, path, token=None):
    reply = gate.api("POST", f"/v1/console/{path}", token=token)
    assert reply.status_code == 201, reply.text
    return reply.json()["secret"]


def test_a_ticket_buys_one_pass_with_the_role_of_its_token(gate):
    ticket = secret(gate, "tickets", TOKENS["viewer"])
    assert fault(gate.api("GET", "/v1/status", token=ticket))[0] == 401
    held = secret(gate, "pass", ticket)
    assert fault(gate.api("POST", "/v1/console/pass", token=ticket))[0] == 401
    assert gate.api("GET", "/v1/status", token=held).json()["role"] == "viewer"
    assert fault(gate.api("DELETE", "/v1/sessions/s-1", token=held))[0] == 403
    assert gate.api("DELETE", "/v1/console/pass", token=held).status_code == 204
    assert fault(gate.api("GET", "/v1/status", token=held))[0] == 401
    assert [event["actor"] for event in gate.events(action="sign_in")] == ["viewer"]
    assert ticket not in str(gate.events()) and held not in str(gate.events())


def test_an_admins_pass_neither_renews_itself_nor_widens_access(gate):
    held = secret(gate, "pass")
    for path in ("console/pass", "console/tickets", "sessions", "sessions/s-1/grants"):
        assert fault(gate.api("POST", f"/v1/{path}", token=held, json={"policy": POLICY}))[0] == 401


def test_they_expire_and_one_token_cannot_push_out_anothers():
    now, one, other = 0, Actor("one", Role.ADMIN, b"1"), Actor("other", Role.VIEWER, b"2")
    held = Passes(lambda: now)
    kept, ticket = (f"Bearer {held.issue(kind, one)[0]}" for kind in (Credential.PASS, Credential.TICKET))
    many = [f"Bearer {held.issue(Credential.PASS, other)[0]}" for _ in range(passes.MOST_EACH + 1)]
    assert [held.identify(Credential.PASS, shown) for shown in many[:2]] == [None, other]
    now = 301
    assert (held.identify(Credential.TICKET, ticket), held.identify(Credential.PASS, kept)) == (None, one)
    now = 12 * 3600
    assert held.identify(Credential.PASS, kept) is None


def test_the_pages_are_served_only_under_a_name_that_cannot_be_rebound(gate):
    for path in ("/", "/console/main.js"):
        assert gate.api("GET", path, headers={"Authorization": ""}).status_code == 200
        assert fault(gate.api("GET", path, headers={"Host": "rebound.test"})) == (421, "Host")
    for path in ("/console/..%2fpasses.py", "/console/missing.js"):
        assert fault(gate.api("GET", path))[0] == 404


def test_serve_names_the_command_that_prints_a_link(gateway):
    gate = gateway(POLICY)
    gate.wait_for_stderr("`outgate console`")
    printed = subprocess.check_output([*OUTGATE, "console", "--json", "--state-dir", gate.state_dir])
    page, _, ticket = json.loads(printed)["url"].partition("/#ticket=")
    assert page == gate.admin_url and secret(gate, "pass", ticket)
    assert gate.admin_token not in gate.stderr + ticket
