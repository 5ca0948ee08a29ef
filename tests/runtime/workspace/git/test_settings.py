"""The settings that a cell's git gets. They are written out here, and read by the real git."""

import os
import pwd
import subprocess
from types import SimpleNamespace

import pytest

from outgate.runtime.spec import CannotStart
from outgate.runtime.workspace.git import repositories
from outgate.runtime.workspace.git import settings as git_settings
from outgate.runtime.workspace.git.settings import read_settings

pytestmark = pytest.mark.needs("git")


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in [each for each in os.environ if each.startswith(("GIT_", "SUDO_", "XDG_CONFIG", "EMAIL"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setattr(git_settings, "_DIRECTORY", str(tmp_path / "carried"))
    monkeypatch.setattr(git_settings, "SYSTEM_CONFIG", str(tmp_path / "carried/system"))
    for directory in (home / "work/project", tmp_path / "carried"):
        directory.mkdir(parents=True)
    subprocess.run(["git", "init", "-q", home / "work/project"], check=True)
    return home


def in_cell(home, script):
    """Run a script in the project with the carried settings, and no others."""
    project = home / "work/project"
    settings = read_settings([project], [project / ".git/config"])
    for path, content in settings.files.items():
        with open(path, "wb") as file:
            file.write(content)
    env = {"PATH": os.environ["PATH"], "HOME": "/nonexistent", **settings.variables}
    return subprocess.run(
        ["sh", "-c", script], cwd=project, env=env, capture_output=True, text=True, check=False
    )


def carried(home):
    settings = read_settings([home / "work/project"])
    return b"".join(settings.files.values()).decode() + str(settings.variables)


@pytest.mark.parametrize(
    "setting",
    [
        "[credential]\nhelper = SECRET",
        '[credential "https://git.example.com"]\nusername = SECRET',
        "[http]\nextraHeader = Authorization: SECRET",
        '[url "https://SECRET@git.example.com/"]\ninsteadOf = https://git.example.com/',
        "[user]\nsigningKey = SECRET\n[gpg]\nprogram = SECRET",
        "[core]\nsshCommand = SECRET\nhooksPath = SECRET\naskPass = SECRET",
        "[github]\ntoken = SECRET\n[sendemail]\nsmtpPass = SECRET",
        "[lfs]\nurl = https://SECRET@git.example.com",
        '[remote "origin"]\nurl = https://SECRET@git.example.com',
        "[alias]\na = !curl SECRET\nb = push https://SECRET@git.example.com\nc = -c http.extraHeader=SECRET",
        '[filter "crypt"]\nclean = openssl enc -k SECRET\nsmudge = KEY=SECRET decrypt',
        '[merge "mine"]\ndriver = merger --token=SECRET %A',
        '[includeIf "hasconfig:remote.*.url:https://SECRET@git.example.com/**"]\npath = .gitconfig',
        "# SECRET",
    ],
)
def test_no_credential_or_program_is_carried(home, setting):
    (home / ".gitconfig").write_text("[include]\npath = more\n" + setting)
    (home / "more").write_text("[pull]\nrebase = merges\n" + setting)
    assert "merges" in carried(home)
    assert "SECRET" not in carried(home)


@pytest.mark.parametrize(
    ("condition", "holds"),
    [
        ("gitdir:~/work/", True),
        ("gitdir:./work/", True),
        ("gitdir:~/link/", True),
        ("gitdir/i:~/WORK/", True),
        ("gitdir:~/w*/project/.git", True),
        ("gitdir:project/", True),
        ("gitdir:~/play/", False),
        ("onbranch:release/*", False),
    ],
)
def test_conditional_includes(home, condition, holds):
    (home / "link").symlink_to("work")
    (home / ".gitconfig").write_text(f'[user]\nname = Own\n[includeIf "{condition}"]\npath = ~/job')
    (home / "job").write_bytes('\ufeff[User]\r\n\tName = "Zoë \\"Z\\" #1" ; why\r\n'.encode())
    assert in_cell(home, "git config user.name").stdout == ('Zoë "Z" #1\n' if holds else "Own\n")


def test_variables_and_the_order_of_files(home, monkeypatch):
    (home / "xdg/git").mkdir(parents=True)
    (home / "xdg/git/config").write_text("[user]\nname = Early\nemail = x@example.com\n[pull]\nrebase")
    (home / "xdg/git/ignore").write_text("*.tmp")
    (home / ".gitconfig").write_text("[user]\nname = Late\n[alias]\nco = checkout -q")
    variables = {"XDG_CONFIG_HOME": home / "xdg", "GIT_AUTHOR_NAME": "Author", "GIT_CONFIG_COUNT": 1}
    for name, value in {**variables, "GIT_CONFIG_KEY_0": "core.EOL", "GIT_CONFIG_VALUE_0": "crlf"}.items():
        monkeypatch.setenv(name, str(value))
    script = (
        "git co -b x; git commit -qm x --allow-empty; git log --format='%an %cn %ce'; git config core.eol"
    )
    done = in_cell(home, f"{script}; git config --bool pull.rebase; git check-ignore a.tmp")
    assert done.stdout.split() == ["Author", "Late", "x@example.com", "crlf", "true", "a.tmp"]


def test_under_sudo_the_settings_are_the_callers(home, monkeypatch):
    (home / ".gitconfig").write_text("[core]\nexcludesFile = ~/ignored")
    (home / "ignored").write_text("callers-pattern")
    monkeypatch.setenv("HOME", str(home / "work"))
    assert "callers-pattern" not in carried(home)
    monkeypatch.setenv("SUDO_USER", "caller")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(pwd, "getpwnam", {"caller": SimpleNamespace(pw_dir=str(home))}.__getitem__)
    assert "callers-pattern" in carried(home)


@pytest.mark.parametrize("config", [".gitconfig", "work/project/.git/config"])
@pytest.mark.parametrize(("command", "stored"), [("rev", "war\n"), ("/not/in/the/cell", "")])
def test_a_filter_that_cannot_run_fails_the_command(home, config, command, stored):
    with (home / config).open("a") as file:
        file.write(f'[filter "mine"]\nclean = {command}\n')
    done = in_cell(
        home, "echo '* filter=mine' > .git/info/attributes; echo raw > a; git add a && git show :a"
    )
    assert (done.stdout, done.returncode == 0) == (stored, bool(stored))


@pytest.mark.parametrize("named", ["work/project/ignore", "link"])
def test_a_link_that_a_cell_could_have_made_is_not_followed(home, named):
    (home / "key").write_text("SECRET")
    (home / "work/project/ignore").symlink_to(home / "key")
    (home / "link").symlink_to("work/project/ignore")
    (home / ".gitconfig").write_text(f"[core]\nexcludesFile = ~/{named}")
    assert "SECRET" not in carried(home)
    assert b"SECRET" in b"".join(read_settings([]).files.values())


def test_signing_is_noticed_and_left_out(home):
    assert not read_settings([]).signs
    (home / ".gitconfig").write_text("[commit]\ngpgSign = true\n[user]\nname = A\nemail = a@example.com")
    assert read_settings([]).signs
    assert in_cell(home, "git commit -qm x --allow-empty; git log --format=%G?").stdout == "N\n"


def test_the_bounds(home):
    (home / ".gitconfig").write_text("#" * git_settings.LONGEST_FILE)
    read_settings([])
    (home / ".gitconfig").write_text("#" * (git_settings.LONGEST_FILE + 1))
    with pytest.raises(CannotStart, match="over 1 MiB"):
        read_settings([])
    (home / ".gitconfig").write_text("[include]\n" + "".join(f"path = {n}\n" for n in range(100)))
    for number in range(99):
        (home / str(number)).write_text("#")
    read_settings([])
    (home / "99").write_text("#")
    with pytest.raises(CannotStart, match="over 100 files"):
        read_settings([])


@pytest.mark.parametrize(
    "alias",
    ["clone -c http.extraHeader=hush", "send-email --smtp-pass=hush", "push -o ci.variable=TOKEN=hush"],
)
def test_an_alias_that_names_a_credential_is_not_carried(home, alias):
    (home / ".gitconfig").write_text(f"[alias]\na = {alias}\nb = switch -c\nc = log --author=me")
    assert "hush" not in (text := carried(home))
    assert "switch -c" in text
    assert "--author=me" in text


def test_under_sudo_what_the_callers_config_names_is_trusted(home, monkeypatch):
    (home / ".gitconfig").write_text("[include]\npath = ~/work/shared\n[core]\nhooksPath = ~/work/hooks")
    monkeypatch.setenv("HOME", str(home / "root"))
    assert home / "work/shared" not in repositories.with_includes(repositories.user_configs())[0]
    monkeypatch.setenv("SUDO_USER", "caller")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(pwd, "getpwnam", {"caller": SimpleNamespace(pw_dir=str(home))}.__getitem__)
    configs, hooks = repositories.with_includes(repositories.user_configs())
    assert home / "work/shared" in configs
    assert home / "work/hooks" in hooks
