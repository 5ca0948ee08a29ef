"""The manual's reference pages agree with the code, and the security page names tests that exist."""

import re
import shutil
from pathlib import Path

from docs import generate
from outgate.audit.events import Kind
from outgate.audit.findings.finding import FindingType
from outgate.audit.findings.settings import FindingSettings
from outgate.authoring.schema import policy_schema
from outgate.config import loader
from outgate.policy import rule_parser
from outgate.policy.model import Reason

TESTS = Path(__file__).parent
DOCS = TESTS.parent / "docs"


def test_no_generated_page_is_stale():
    stale = [page.name for page in generate.stale()]
    assert stale == [], "These pages differ from the code; run `python -m docs.generate`."


def test_a_stale_page_is_noticed_and_restored(tmp_path):
    copy = shutil.copytree(DOCS, tmp_path / "docs")
    page = copy / "reference/cli.md"
    current = generate.stale(copy).get(page, page.read_text())
    page.write_text(current.replace("--policy FILE", "--rules FILE"))
    assert generate.stale(copy)[page] == current


def test_a_help_text_cannot_become_markup():
    assert generate.text("*.a <b>\n [c](d) `*`") == r"\*.a \<b> \[c](d) `*`"


def first_column(page, heading):
    """Return the code spans in the first column of the tables under a heading."""
    section = re.search(rf"(?ms)^#+ {heading}\n(.*?)(?=^#+ |\Z)", (DOCS / page).read_text())[1]
    return set(re.findall(r"`([^`]+)`", " ".join(re.findall(r"(?m)^\|([^|]*)\|", section))))


def test_the_table_of_refusals_has_every_reason():
    assert first_column("reference/proxy.md", "Refusals") == set(Reason) - {Reason.ALLOWED}


def test_the_table_of_events_has_every_kind():
    assert first_column("reference/events.md", "Events") == set(Kind)


def test_the_table_of_findings_has_every_type():
    assert first_column("guides/investigation.md", "Findings") - {"finding"} == set(FindingType)


def test_the_policy_page_has_every_key():
    assert first_column("reference/policy.md", "Keys of a policy") == set(policy_schema()["properties"])
    assert first_column("reference/policy.md", "Keys of a rule") == set(rule_parser._ALLOW_KEYS)


def test_the_config_page_names_every_key():
    page = (DOCS / "reference/config.md").read_text()
    assert [key for key in loader._SECTIONS if f"`{key}`" not in page] == []


def test_the_documented_settings_of_findings_are_the_defaults(tmp_path):
    example = re.search(r"(?s)```yaml\n(findings:.*?)```", (DOCS / "guides/investigation.md").read_text())[1]
    (tmp_path / "config.yaml").write_text(f"version: 1\n{example}")
    assert loader.load_config(tmp_path / "config.yaml").findings == FindingSettings()


def named_tests(text):
    return re.findall(r"`([\w/]+(?:/|test_\w+\.py))`", text)


def test_every_test_that_the_security_page_names_exists():
    names = set(named_tests((DOCS / "security.md").read_text())) - {"tests/"}
    missing = [
        name for name in names if not ((TESTS / name).is_file() or any((TESTS / name).rglob("test_*.py")))
    ]
    assert sorted(missing) == []


def test_every_promise_names_a_test():
    promises = re.findall(r"(?ms)^### (\d+)\. (.*?)(?=^#|\Z)", (DOCS / "security.md").read_text())
    assert promises
    assert [number for number, text in promises if not named_tests(text)] == []
