"""`serve`, `run` and `session create` show the linter's warnings of exposure."""

import subprocess

import pytest

from outgate.authoring.lint.startup import MAX_SHOWN, exposure_warnings
from outgate.cli.run.flags import Flags
from outgate.cli.run.plan import make_plan
from outgate.policy.loader import load_policy
from tests.lab.gateway import OUTGATE

EXPOSED = 'version: 1\nallow:\n  - "*.github.io"{}\n  - origin.test\n  - origin.test\n'
either = pytest.mark.parametrize(
    ("comment", "warns"), [("", True), ("  # lint: accept shared-wildcard", False)]
)


def assert_warned(stderr, warns):
    assert (":3: shared-wildcard: *.github.io reaches third parties" in stderr) is warns, stderr
    assert ("`outgate policy lint`" in stderr) is warns and "shadowed" not in stderr


@either
def test_serve_and_session_create(lab, comment, warns):
    gate = lab.gateway(EXPOSED.format(comment))
    gate.wait_for_stderr("Ready")
    assert_warned(gate.stderr, warns)
    argv = [*OUTGATE, "session", "create", "--policy", gate.policy_path, "--state-dir", gate.state_dir]
    done = subprocess.run(argv, capture_output=True, text=True, check=True, timeout=60)
    assert_warned(done.stderr, warns)
    assert done.stdout.startswith("export ")


@either
def test_run(tmp_path, capsys, comment, warns):
    (path := tmp_path / "policy.yaml").write_text(EXPOSED.format(comment))
    make_plan(Flags(("true",), policy=path, state_dir=tmp_path / "state"))
    assert_warned(capsys.readouterr().err, warns)


@pytest.mark.parametrize(("host", "said"), [("*", "outgate: warning: --allow: any-host:"), ("a.test", "")])
def test_run_names_the_flag(tmp_path, capsys, host, said):
    make_plan(Flags(("true",), allow=(host,), state_dir=tmp_path / "state"))
    assert " ".join(capsys.readouterr().err.split()[:4]) == said


def test_many_warnings_are_cut_short_and_a_comment_counts_in_an_include(tmp_path):
    (tmp_path / "part.yaml").write_text("version: 1\nallow: ['*']  # lint: accept any-host")
    rules = "".join(f"  - {{host: h{n}.test, handling: tunnel}}\n" for n in range(MAX_SHOWN + 3))
    (path := tmp_path / "policy.yaml").write_text(f"version: 1\ninclude: [./part.yaml]\nallow:\n{rules}")
    *shown, last = exposure_warnings(load_policy(path), path)
    assert [": tunnel: " in line for line in shown] == [True] * MAX_SHOWN
    assert last.startswith("There are 3 more.")


def test_the_policys_own_handling_is_one_warning(tmp_path):
    (path := tmp_path / "policy.yaml").write_text("version: 1\nhandling: tunnel\nallow: [a.test, b.test]")
    warning, _ = exposure_warnings(load_policy(path), path)
    assert warning.startswith(f"warning: {path}:2: tunnel: ")
