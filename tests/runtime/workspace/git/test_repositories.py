from pathlib import Path

import pytest

from outgate.runtime.workspace.git import config as git_config
from outgate.runtime.workspace.git import repositories


@pytest.mark.parametrize(
    "config",
    [
        "[core]\n\tfsmonitor = evil\n",
        "[core] fsmonitor = evil\n",
        "[core]\n\tbare = false\rfsmonitor = evil\n",
        "[user]\n\tname = a\\\n[core]\n\tpager = evil\n",
        "[core]\n\tworktree = ../../../evil\n",
        "[include]\n\tpath = evil\n",
        '[remote "origin"]\n\turl = ext::evil\n',
        '[remote "origin"]\n\turl = -oProxyCommand=evil\n',
        '[remote "origin"]\n\tuploadpack = evil\n',
        '[submodule "a"]\n\tupdate = !evil\n',
    ],
)
def test_what_could_run_code_is_not_harmless(config):
    assert "evil" not in git_config.merge("", config).text


def test_what_clone_writes_is_harmless():
    config = (
        "[core]\n\trepositoryformatversion = 0\n\tbare = false\n"
        '[remote "origin"]\n\turl = git@git.example.com:a/b.git\n'
        "\tfetch = +refs/heads/*:refs/remotes/origin/*\n"
        '[branch "fix/it"]\n\tremote = origin\n\tmerge = refs/heads/fix/it\n'
    )
    assert git_config.merge("", config).text == config


def test_includes_and_hook_directories_are_read_as_git_reads_them(tmp_path):
    (tmp_path / "config").write_text('[includeIf "gitdir:/a]/"] PATH = "more #1" ; comment\n# path = no\n')
    (tmp_path / "more #1").write_text("[include]\npath=config\n[Core]\n hooksPath = my\\\n-hooks\n")
    files, hooks = repositories.with_includes([tmp_path / "config"])
    assert set(files) == {tmp_path / "config", tmp_path / "more #1"}
    assert hooks == [Path("my-hooks")]
