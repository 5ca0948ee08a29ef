import json
import sys

import pytest

from outgate.cli.main import main
from tests.audit.journals import DENY, segments
from tests.audit.report.reports import Page, Story
from tests.lab.embedded import embedded_gateway

POLICY = "{version: 1, allow: [origin.test, {host: dual.test, handling: tunnel}]}"


@pytest.fixture
def report(monkeypatch, capsys):
    def run(state, *args, status=0):
        monkeypatch.setenv("OUTGATE_STATE_DIR", str(state))
        monkeypatch.setattr(sys, "argv", ["outgate", "audit", "report", *args])
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == status
        return capsys.readouterr()

    return run


@pytest.fixture
def state(tmp_path):
    story = Story(tmp_path)
    story.add(1, "connect", "a", DENY)
    story.journal.close()
    return tmp_path


@pytest.mark.needs("curl")
def test_a_real_gateways_bytes_are_counted_once(lab, report):
    with embedded_gateway(lab, POLICY) as gate:
        urls = ["https://origin.test/", "https://origin.test/", "http://origin.test/", "https://dual.test/"]
        assert gate.run("curl", "-fsS", "-d", "x" * 50_000, *urls).stdout == "hello" * 4
        gate.run("curl", "-s", "https://denied.test/")
    data = json.loads(report(gate.state_dir, "--json").out)
    assert (data["version"], data["chain"]["state"]) == (1, "intact")
    assert 200_000 <= data["bytes"]["bytes_up"] < 210_000
    assert {row["handling"]: row["count"] for row in data["bytes"]["by_handling"]["rows"]} == {
        "inspect": 3,
        "tunnel": 1,
    }
    assert sum(row["bytes_up"] for row in data["destinations"]["rows"]) == data["bytes"]["bytes_up"]
    assert data["summary"]["decisions"]["allow"] == {"dns": 0, "connect": 2, "request": 3, "total": 5}
    assert "denied.test:443" in Page(report(gate.state_dir).out).text["denials"]


def test_a_file_is_private(report, state):
    out = state / "report.html"
    assert report(state, "--out", str(out)) == ("", f"outgate: Wrote {out}.\n")
    assert out.stat().st_mode & 0o777 == 0o600
    assert out.read_text().startswith("<!doctype html>")


def test_a_terminal_gets_a_file_in_place_of_markup(report, state, monkeypatch):
    monkeypatch.chdir(state)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert report(state).out == ""
    assert len(list(state.glob("outgate-report-*.html"))) == 1


def test_damage_and_emptiness_are_also_said_on_stderr(report, state):
    assert "No event matches" in report(state, "--session", "typo").err
    path = segments(state / "audit")[0]
    path.write_bytes(path.read_bytes().replace(b"bad.", b"sad."))
    assert "The journal is damaged" in report(state, "--json").err


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--since", "soon"], "--since cannot use"),
        (["--since", "1h", "--until", "2h"], "swap them"),
        (["--session", ""], "--session is empty"),
        (["--out", "no/such/directory.html"], "cannot be written"),
        (["--state-dir", "nowhere"], "There is no journal"),
    ],
)
def test_bad_input_gets_a_sentence(report, state, monkeypatch, args, cause):
    monkeypatch.chdir(state)
    assert cause in report(state, *args, status=2).err
