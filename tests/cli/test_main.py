import pytest
from typer.testing import CliRunner

from outgate.cli.main import application


@pytest.mark.parametrize(
    ("group", "summary"),
    [
        ([], "run Run a command in a cell: a disposable sandbox whose only network is the gateway."),
        (["policy"], "init Write a commented starter policy."),
        (["audit"], "tail "),
    ],
)
def test_a_list_of_commands_cuts_no_sentence_short(group, summary):
    listed = CliRunner().invoke(application(), [*group, "--help"]).output.partition("Commands:")[2]
    assert summary in " ".join(listed.split())
    assert "..." not in listed
    assert " .\n" not in listed
