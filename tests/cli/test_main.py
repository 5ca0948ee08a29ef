import pytest
import typer
from typer.testing import CliRunner

from outgate.base.errors import OutgateError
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


def commands(group):
    for command in group.commands.values():
        yield from commands(command) if hasattr(command, "commands") else [command]


def parse(name, *words):
    command = typer.main.get_command(application([name])).commands[name]
    return command.make_context(name, list(words)).params


def test_every_option_of_one_value_refuses_a_second():
    tried = 0
    for command in commands(typer.main.get_command(application())):
        for option in command.params:
            if option.param_type_name == "option" and not (option.multiple or option.is_flag):
                flag = max(option.opts, key=len)
                with pytest.raises(OutgateError, match=f"^{flag} takes one value") as refused:
                    command.make_context(command.name, [option.opts[-1], "first", f"{flag}=second"])
                assert "second" not in str(refused.value)
                tried += 1
    assert tried > 100


def test_a_second_workspace_is_sent_to_rw():
    with pytest.raises(OutgateError, match="share each other directory with --rw"):
        parse("run", "--workspace", "a", "--workspace", "b", "true")


def test_a_switch_and_its_opposite_are_refused():
    with pytest.raises(OutgateError, match="--dry-run and --no-dry-run disagree"):
        parse("serve", "--dry-run", "--no-dry-run")


def test_the_same_value_twice_a_repeatable_option_and_the_commands_own_flags_pass():
    own = ["tool", "--timeout=1", "--timeout=2"]
    given = parse("run", "--timeout=5", "--timeout", "5", "-q", "--quiet", "--allow=a", "--allow=b", *own)
    assert (given["timeout"], list(given["allow"]), list(given["command"])) == ("5", ["a", "b"], own)
