import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from outgate.authoring.writer import Draft, Entry
from outgate.base.yaml_parser import parse_yaml
from outgate.policy.loader import parse_policy


@settings(deadline=None, derandomize=True, database=None)
@given(st.text())
@example('x\n  - "*"')
@example("x\u2028allow: [a]\x85\r\ufeff")
@example("null")
@example("a: b #c" * 30)
def test_no_text_leaves_its_place(text):
    entries = [
        Entry(text, text),
        Entry({"host": text, "paths": [text]}, [text, text]),
        Entry(text, text, True),
    ]
    written = Draft(header=[text], footer=[text], allow=entries).text()
    assert yaml.safe_load(written) == {"version": 1, "allow": [text, {"host": text, "paths": [text]}]}
    assert parse_yaml(written, "p").value["allow"].value[0].value == text


def test_a_suggestion_takes_effect_when_it_is_uncommented():
    rule = {"host": "a.example", "paths": [f"/directory-{number}/**" for number in range(20)]}
    text = Draft(allow=[Entry(rule, suggested=True)]).text()
    assert parse_policy(text, "p").rules == ()
    assert len(parse_policy(text.replace("  # ", "  "), "p").rules[0].paths) == 20
