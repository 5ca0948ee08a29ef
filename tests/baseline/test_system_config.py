"""What the system config must be, what it locks, and its sinks."""

import os
import subprocess

import pytest

from outgate.base.errors import OutgateError
from outgate.base.state_dir import SYSTEM_DIRECTORY
from outgate.config import Config, gateway_config
from outgate.config.baselines import load_baselines
from tests.lab.gateway import OUTGATE
from tests.lab.receivers import HttpReceiver
from tests.lab.system_config import BASELINE, CONFIG, ROOTS
from tests.lab.waiting import wait_for

COMPANY = "version: 1\nallow: [origin.test]"
SINK = "sinks: [{type: http, name: siem, url: 'http://127.0.0.1:9/', token: {file: token}}]\n"
TOKEN, MORE = SYSTEM_DIRECTORY / "token", SYSTEM_DIRECTORY / "more.yaml"


def refusal(user_config=None):
    with pytest.raises(OutgateError) as raised:
        load_baselines(gateway_config(user_config))
    return str(raised.value)


@pytest.fixture
def whole(system):
    system.write(TOKEN, "token-0123456789")
    system.write(MORE, COMPANY)
    system.install("version: 1\ninclude: [more.yaml]", SINK)
    assert len(load_baselines(gateway_config(None))) == 1
    return system


def test_a_directory_without_a_config_changes_nothing(system):
    assert gateway_config(None) == Config()
    SYSTEM_DIRECTORY.chmod(0o777)
    assert "written by others" in refusal()


def test_only_root_may_be_able_to_write_any_part(whole):
    for path in (SYSTEM_DIRECTORY, CONFIG, BASELINE, MORE, ROOTS, TOKEN):
        mode = path.stat().st_mode
        for bit in (0o020, 0o002):
            path.chmod(mode | bit)
            assert f"{path} can be written by others" in refusal()
        path.chmod(mode)


@pytest.mark.needs(root=True)
def test_root_must_own_every_part(whole):
    for path in (SYSTEM_DIRECTORY, CONFIG, BASELINE, MORE, ROOTS, TOKEN):
        os.chown(path, 54321, -1)
        assert f"{path} does not belong to root" in refusal()
        os.chown(path, 0, -1)


def test_links_are_followed_and_every_directory_on_the_way_counts(whole):
    (directory := SYSTEM_DIRECTORY / "kept").mkdir(0o755)
    BASELINE.unlink()
    BASELINE.symlink_to("kept/../kept/real.yaml")
    assert "cannot be read (No such file" in refusal()
    whole.write(directory / "real.yaml", COMPANY)
    assert load_baselines(gateway_config(None))
    directory.chmod(0o1777)
    assert f"{directory} can be written" in refusal()
    CONFIG.unlink()
    CONFIG.symlink_to(CONFIG)
    assert "Too many levels" in refusal()
    CONFIG.unlink()
    os.mkfifo(CONFIG, 0o644)
    assert "not a regular file" in refusal()


@pytest.mark.parametrize(
    ("baseline", "config", "said"),
    [
        ("allow: [", "", "baseline.yaml:1"),
        ("version: 1\nunlisted: ask", "", "could approve any host"),
        (COMPANY, "listen: 127.0.0.1:1", "not for the system config"),
        (COMPANY, "sinks: [{type: stdout}]", "stdout is the user's"),
        (COMPANY, SINK.replace("file: token", "env: PATH"), "a variable is the user's"),
        (COMPANY, "sinks: [{type: file, path: ~/events}]", "~ is wherever"),
        (None, "baseline: ~/baseline.yaml", "~ is wherever"),
        (None, "baseline:", "`baseline` is empty"),
    ],
)
def test_what_is_broken_or_left_to_the_user_is_refused(system, baseline, config, said):
    system.install(baseline, config)
    assert said in refusal()


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("assume_public: 10.0.0.0/8", "locks `assume_public`"),
        ("upstream_dns: 127.0.0.1", "locks `upstream_dns`"),
        ("upstream_ca: mine.pem", "locks `upstream_ca`"),
        ("parent_proxy: http://127.0.0.1:3128", "locks `parent_proxy`"),
        ("publish: true", "locks `publish`"),
        ("journal: {max_size: 1MiB, when_full: drop}", "would lose events"),
        ("sinks: [{type: file, name: siem, path: x}]", "has the sink siem"),
    ],
)
def test_a_users_config_cannot_undo_it(whole, tmp_path, line, said):
    (mine := tmp_path / "mine.yaml").write_text(f"version: 1\n{line}")
    assert said in refusal(mine)


def test_no_flag_or_variable_moves_a_lock(system, outgate, tmp_path):
    system.install(COMPANY, f"state_dir: {tmp_path / 'state'}")
    for words, variables, key in [
        (["serve", "--assume-public", "10.0.0.0/8"], {}, "assume_public"),
        (["serve"], {"OUTGATE_UPSTREAM_DNS": "127.0.0.1"}, "upstream_dns"),
        (["run", "--runtime=namespace", "--upstream-ca", BASELINE, "true"], {}, "upstream_ca"),
        (["run", "--runtime=namespace", "--state-dir", tmp_path / "other", "true"], {}, "state_dir"),
    ]:
        done = outgate(*words, env=os.environ | variables)
        assert done.returncode in (2, 125)
        assert f"{CONFIG} locks `{key}`" in done.stderr


def test_a_users_baseline_locks_what_its_config_leaves_out(outgate, tmp_path):
    (tmp_path / "b.yaml").write_text(COMPANY)
    (tmp_path / "c.yaml").write_text("version: 1\nbaseline: b.yaml")
    done = outgate("serve", "--config=c.yaml", "--state-dir=state", "--assume-public=10.0.0.0/8")
    assert (done.returncode, "c.yaml locks `assume_public`" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    ("baseline", "theirs", "mine", "forbidder"),
    [
        (None, "", "", None),
        (None, "publish: false", "", "config.yaml"),
        (COMPANY, "", "", "config.yaml"),
        (COMPANY, "publish: true", "", None),
        (COMPANY, "publish: true", "publish: false", "mine.yaml"),
        (None, "", "baseline: b.yaml", "mine.yaml"),
        (None, "", "baseline: b.yaml\npublish: true", None),
    ],
)
def test_who_forbids_publishing(system, tmp_path, baseline, theirs, mine, forbidder):
    system.install(baseline, theirs)
    (tmp_path / "mine.yaml").write_text(f"version: 1\n{mine}")
    file = gateway_config(tmp_path / "mine.yaml").locks.get("publish")
    assert (file and file.name) == forbidder


def test_no_port_is_published_past_the_system_config_or_the_gateways(system, gateway, cell, tmp_path):
    (mine := tmp_path / "mine.yaml").write_text("version: 1\npublish: false")
    flags = ["--publish=0:3000", "--gateway", "--state-dir", gateway(None, "--config", mine).state_dir]
    for file in (mine, CONFIG):  # the gateway is older than the second
        done = cell("echo", "ran", flags=flags)
        assert (done.stdout, f"{file} forbids --publish" in done.stderr) == ("", True), done.stderr
        system.install(COMPANY)


@pytest.mark.needs(root=True)
def test_nothing_starts_for_a_user_who_cannot_read_it(whole, cell):
    for path, said in ((TOKEN, "a relay on this host"), (CONFIG, "(Permission denied)")):
        path.chmod(0o600)
        done = cell("echo", "ran", as_user=True, flags=["--upstream-ca", ROOTS])
        assert (done.returncode, done.stdout) == (2, "")
        assert said in done.stderr


def test_its_sinks_hear_a_run_with_sinks_and_a_state_directory_of_its_own(system, cell, tmp_path):
    (tmp_path / "c.yaml").write_text("version: 1\nsinks: [{type: file, path: x, filter: {kind: finding}}]")
    system.write(TOKEN, "token-0123456789")
    with HttpReceiver() as siem:
        system.install(COMPANY, SINK.replace("http://127.0.0.1:9/", siem.url))
        flags = ["--upstream-ca", ROOTS, "--config", tmp_path / "c.yaml", "--ro", SYSTEM_DIRECTORY]
        script = f"cat {TOKEN} {BASELINE}; curl -s http://canary.test/; read _"
        process = cell.start("sh", "-c", script, flags=flags, stdin=subprocess.PIPE)
        wait_for(
            lambda: any(event.get("baseline") and event.get("port") for event in siem.events), "the event"
        )
        done = cell.finish(process, "\n")
    assert COMPANY in done.stdout
    assert "token-0123456789" not in done.stdout
    forgetting = [*OUTGATE, "audit", "sinks", "--forget=siem", f"--state-dir={done.state_dir}"]
    assert "still in the config" in subprocess.run(forgetting, capture_output=True, text=True).stderr
