"""The keys `leaks`, `credentials`, `forward_headers`, `api` and `provider_tools`, and their defaults."""

import json

import pytest

from outgate.base.errors import OutgateError
from outgate.policy.loader import load_policy, parse_policy, parse_stored_policy
from outgate.policy.obligations import ModelApiRule
from outgate.policy.snapshots import compare, dump_policy, with_grants
from tests.policy.asking import connect, policy, request, request_under

PLAIN = "allow: [{host: a.test, secret: S}]"
FORWARDING = "allow: [{host: a.test, forward_headers: [X-Forwarded-For, X-Host]}]"


def injected_only(decision):
    return bool(decision.obligations and decision.obligations.injected_only)


@pytest.mark.parametrize(
    "text",
    [
        f"{PLAIN}\nleaks: {{known: report}}",
        f"{PLAIN}\nleaks: {{patterns: off}}",
        *(
            PLAIN.replace("S}", f"S, {keys}}}")
            for keys in (
                "credentials: any",
                "forward_headers: X-Host",
                "api: openai",
                "api: gemini, provider_tools: [b, a]",
            )
        ),
    ],
)
def test_a_key_is_in_the_digest_the_snapshot_and_the_changes(text):
    made = policy(text)
    assert made.digest != policy(PLAIN).digest
    assert parse_stored_policy(dump_policy(made)).digest == with_grants(made, []).digest == made.digest
    assert compare(policy(PLAIN), made) != compare(made, made)


def test_a_policy_without_the_keys_has_the_digest_that_it_had_before_them():
    assert policy(PLAIN).digest == "e90ea13001ef5fa23b174a9b6047ede2"
    assert policy(f"{PLAIN}\nleaks: {{known: block, patterns: report}}").digest == policy(PLAIN).digest


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("leaks: off", "two settings"),
        ("leaks: {known: deny}", "`known`"),
        ("leaks: {pattern: block}", "patterns"),
        ("allow: [{host: a.test, api: antropic}]", "anthropic"),
        ("allow: [{host: a.test, provider_tools: [web_search]}]", "needs `api`"),
        ("allow: [{host: a.test, api: openai, provider_tools: a b}]", "no spaces"),
        ("allow: [{host: a.test, api: openai, handling: tunnel}]", "`api` cannot be enforced"),
        ("allow: [{host: '*.test', api: openai}, {host: a.test, handling: raw}]", "`api` cannot be enforced"),
        ("allow: [{host: a.test, forward_headers: [X-Forwarded-*]}]", "no wildcards"),
        ("allow: [{host: a.test, credentials: all}]", "`credentials: any`"),
        ("include: [{preset: github-read, provider_tools: []}]", "not for a model API"),
    ],
)
def test_mistakes_are_named(text, said):
    with pytest.raises(OutgateError) as refused:
        policy(text)
    assert said in str(refused.value)


def test_an_include_cannot_hold_leak_settings_that_would_be_lost(tmp_path):
    (tmp_path / "part.yaml").write_text("version: 1\nleaks: {patterns: block}")
    (top := tmp_path / "top.yaml").write_text("version: 1\ninclude: [./part.yaml]")
    with pytest.raises(OutgateError, match="would be lost"):
        load_policy(top)
    top.write_text(top.read_text() + "\nleaks: {patterns: block}")
    assert load_policy(top).leaks.patterns == "block"


@pytest.mark.parametrize(
    ("rules", "target", "refuses"),
    [
        ("{host: a.test, secret: S}", "/", True),
        ("{host: a.test, secret: S, credentials: any}", "/", False),
        ("a.test", "/", False),
        ("a.test, {host: a.test, paths: /v1/**, secret: S}", "/x/../V1/upload", True),
        ("a.test, {host: a.test, paths: /v1/**, secret: S}", "/v2/upload", False),
        ("{host: a.test, secret: S}, {host: a.test, secret: S, credentials: any}", "/", True),
        ("{host: '*.test', secret: S}", "/", True),
        ("{host: '*.test', secret: S}, a.test", "/", False),
        ("{host: '*.test', secret: S}, {host: a.test, paths: /other}", "/", True),
        ("{host: '*.test', secret: S, credentials: injected-only}, a.test", "/", True),
    ],
)
def test_a_rule_with_a_secret_is_injected_only(rules, target, refuses):
    made = policy(f"allow: [{rules}]")
    for each in (made, parse_stored_policy(dump_policy(made))):
        assert injected_only(request(each, target)) is refuses


def test_the_default_leaves_a_narrower_tunnel_alone():
    made = policy("allow: [{host: '*.test', paths: /v1/**, secret: S}, {host: a.test, handling: tunnel}]")
    assert (connect(made, "a.test").handling, connect(made, "a.test").obligations) == ("tunnel", None)


@pytest.mark.parametrize(("option", "refuses"), [("", True), (", credentials: any", False)])
def test_a_presets_secret_is_injected_only(option, refuses):
    made = policy(f"include: [{{preset: npm, hosts: [a.test], secret: S{option}}}]")
    assert injected_only(request(made, "/left-pad")) is refuses


def test_no_layer_lifts_anothers_injected_only():
    lax = PLAIN.replace("S}", "S, credentials: any}")
    assert injected_only(request_under(lax, PLAIN)) and injected_only(request_under(PLAIN, lax))
    assert not injected_only(request_under(lax, lax))


@pytest.mark.parametrize(
    ("above", "kept"),
    [
        (FORWARDING, {"x-forwarded-for", "x-host"}),
        ("allow: [{host: a.test, handling: tunnel, forward_headers: x-host}]", {"x-host"}),
        ("allow: [a.test]", set()),
        ("mode: dry-run", set()),
    ],
)
def test_every_layer_must_list_a_routing_header(above, kept):
    assert request_under(FORWARDING, above).obligations.forward_headers == kept


def test_only_a_rule_that_matches_in_full_forwards_headers():
    made = policy("allow: [a.test, {host: a.test, paths: /in/**, forward_headers: X-Host}]")
    assert request(made, "/in/x").obligations.forward_headers == {"x-host"}
    assert request(made, "/in/../out").obligations is None


def test_api_binds_under_any_interpretation_and_in_every_layer():
    own = "allow: [a.test, {host: a.test, paths: /v1/**, api: openai, provider_tools: web_search}]"
    searching = ModelApiRule("openai", ("web_search",))
    assert request(policy(own), "/x/../V1/responses").obligations.apis == (searching,)
    assert request(policy(own), "/v1/responses", upgrade="websocket").obligations.apis == (searching,)
    assert request(policy(own), "/other").obligations is None
    both = request_under(own, "allow: [{host: a.test, api: openai}]", target="/v1/responses")
    assert both.obligations.apis == (searching, ModelApiRule("openai"))


@pytest.mark.parametrize("preset", ["anthropic", "cohere", "gemini", "groq", "mistral", "openai"])
def test_every_rule_of_a_stored_model_preset_gets_its_api(preset):
    today = policy(f"include: [{preset}]")
    stored = json.loads(dump_policy(today))
    for rule in stored["allow"]:
        del rule["api"]
    assert parse_stored_policy(json.dumps(stored)).digest == today.digest


def test_a_stored_rule_for_uploads_beside_a_model_preset_gets_no_api():
    rules = [
        {"host": "api.anthropic.com", "methods": ["POST"], "paths": [path]}
        for path in ("/v1/files", "/v1/messages")
    ]
    stored = parse_stored_policy(json.dumps({"version": 1, "allow": rules}))
    assert [rule.api for rule in stored.rules] == [None, ModelApiRule("anthropic")]


def test_a_model_preset_that_was_stored_without_api_gets_it():
    rule = {"host": "api.anthropic.com", "methods": ["POST"], "paths": ["/v1/messages"]}
    old = json.dumps({"version": 1, "allow": [rule]})

    def obligations(snapshot):
        return request(parse_stored_policy(snapshot), "/v1/messages", "POST", host=rule["host"]).obligations

    assert obligations(old).apis == (ModelApiRule("anthropic"),)
    assert obligations(dump_policy(parse_policy(old, "written today"))) is None
