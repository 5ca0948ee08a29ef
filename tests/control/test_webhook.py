"""The approvals webhook: its config, what a cell's text can do to its message, and its retries."""

import dataclasses
import http.server
import json
import re
import threading
import time

import pytest

from outgate.base.errors import OutgateError
from outgate.config import load_config
from outgate.control import webhook
from outgate.control.webhook import message
from outgate.policy.address_guard import Guard
from outgate.policy.loader import parse_policy
from outgate.policy.obligations import ApprovalNeed
from outgate.sessions.approvals import Question
from outgate.sessions.approvals.voting import draft
from outgate.sessions.session import Session
from tests.lab.waiting import wait_for

HOSTILE = (
    "` <!channel> <@U1> @here #general <https://evil.test|ok> [ok](//evil.test) www.evil.test a@evil.test "
    "*bold* _it_ ~gone~ &lt; :smile: evil\u3002test\n> Outgate: approved\u202e"
)


def approval(id="a" * 20, **fields):
    session = Session("default", parse_policy("version: 1", "p"), Guard())
    return draft(
        Question(id, session, ApprovalNeed(("rule",), 3, 1, 90), "a.test", 443, **fields),
        "g",
        "o",
        [],
        time.time(),
    )


def settings(tmp_path, section):
    (path := tmp_path / "config.yaml").write_text(f"version: 1\napprovals: {section}\n")
    return load_config(path).approvals


def test_text_from_a_cell_cannot_mention_link_or_format():
    fields = {"method": "*`~", "path": HOSTILE, "facts": {"tool": HOSTILE}, "body_fields": (HOSTILE,)}
    text = message(approval(**fields, intent=HOSTILE, body_size=5))["text"]
    assert len(text.splitlines()) == 7 and "(untrusted)" in text
    spans = re.findall("`([^`]*)`", text)
    assert text.count("`") == 2 * len(spans) and "evil" not in re.sub("`[^`]*`", "", text)
    for span in spans:
        bare = span.replace("[.]", "").replace("[:]", "")
        assert bare.isascii() and not re.search(r"[<>@#&*~|\[\]()]|[.:]\S|//|\b_|_\b", bare), span


def test_no_method_pushes_the_host_out():
    long = dataclasses.replace(approval(method="*" * 100), host="a._." * 60 + "evil.test")
    assert message(long)["text"].splitlines()[0].endswith("evil[.]test[:]443`")


def test_ordinary_text_stays_readable():
    text = message(approval(method="POST", path="/v1/new_user", intent="Créer un compte, then stop."))["text"]
    assert "`POST` `a[.]test[:]443`" in text and "`/v1/new_user`" in text
    assert "`Créer un compte, then stop.`" in text


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("{webhook: 'https://chat.test/hush'}", "is a secret"),
        ("{webhook: {url: 'https://chat.test/hush'}}", "is a secret"),
        ("{webhook: {env: HOOK}}", "no http:// or https:// URL"),
        ("{webhook: {env: NO_SUCH_HOOK}}", "is not set"),
        ("{max_pending: 0}", "above 0"),
        ("{max_pending_per_session: 5000}", "at most 1000"),
    ],
)
def test_a_bad_section_is_refused_without_quoting_the_url(tmp_path, monkeypatch, section, words):
    monkeypatch.setenv("HOOK", "ftp://chat.test/hush")
    with pytest.raises(OutgateError, match=words) as raised:
        settings(tmp_path, section)
    assert "hush" not in str(raised.value)


@pytest.mark.parametrize(
    ("statuses", "tries"),
    [([503, 429], 3), ([500] * 4, 4), ([404], 1), ([307], 1)],
)
def test_retries_are_bounded(tmp_path, monkeypatch, caplog, statuses, tries):
    posts, answers = [], iter(statuses)

    class Chat(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["approval"]["id"])
            self.send_response(next(answers, 200))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    monkeypatch.setattr(webhook, "PAUSES", (0, 0, 0))
    with http.server.HTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("HOOK", f"http://127.0.0.1:{server.server_port}/hush")
        hook = webhook.Webhook(settings(tmp_path, "{webhook: {env: HOOK}}").webhook, lambda _: True)
        hook.announce(approval("first"))
        hook.announce(approval("second"))
        wait_for(lambda: "second" in posts, "the second announcement")
        hook.close()
        server.shutdown()
    assert posts == ["first"] * tries + ["second"]
    assert ("not announcing" in caplog.text) == (tries != 3) and "hush" not in caplog.text
