"""A request that waits is refused if the policy changes so that its finished steps are no longer enough."""

import json

import pytest

from tests.lab.proxy_client import read_reply
from tests.proxy.test_approval_gate import gate, pending, post, replace_policy, sent, vote

__all__ = ["gate"]


@pytest.mark.parametrize(("then", "status"), [("block", 403), ("'off'", 200)])
def test_a_head_that_was_searched_under_looser_leak_settings(gate, origin, then, status):
    policy = "version: 1\nleaks: {patterns: %s}\nallow: [{host: origin.test, approval: always}]"
    replace_policy(gate, policy % "report")
    with sent(gate, post("http://origin.test/echo", b"")) as sock:
        pending(gate)
        replace_policy(gate, policy % then)
        if status == 200:
            vote(gate)
        assert read_reply(sock).status == status
    assert len(origin.requests) == (status == 200)


@pytest.mark.parametrize(("url", "status"), [("https://a.test/a.png", 403), ("data:,a", 200)])
def test_a_url_for_a_model_provider_that_the_policy_has_since_dropped(gate, origin, url, status):
    policy = "version: 1\nallow: [{host: origin.test, api: openai, approval: always}, %s]"
    replace_policy(gate, policy % "a.test")
    body = json.dumps({"input": [{"image_url": url}]}).encode()
    with sent(gate, post("http://origin.test/echo", body, "Content-Type: application/json")) as sock:
        pending(gate)
        replace_policy(gate, policy % "b.test")
        if status == 200:
            vote(gate)
        assert read_reply(sock).status == status
    assert len(origin.requests) == (status == 200)
