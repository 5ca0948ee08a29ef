"""The `store` section and its variable. Nothing here connects."""

import pytest

from outgate.base.errors import OutgateError
from outgate.config import Config, load_config
from outgate.config.store import with_store_variable
from outgate.sessions.valkey.settings import StoreSettings


def read(directory, section):
    (path := directory / "config.yaml").write_text(f"version: 1\nstore: {section}\n")
    return load_config(path).store


def test_a_url_alone_or_with_more(tmp_path, monkeypatch):
    monkeypatch.setenv("WORD", "hunter2")
    assert read(tmp_path, "valkey://store.test") == StoreSettings("store.test")
    full = read(tmp_path, "{url: 'rediss://gate@[fd00::1]:7000/3', password: {env: WORD}, grace: 5m}")
    assert full == StoreSettings("fd00::1", 7000, 3, True, "gate", "hunter2", grace=300)
    assert "hunter2" not in f"{full} {full!r}"


def test_the_variable_replaces_only_the_url(tmp_path, monkeypatch):
    monkeypatch.setenv("OUTGATE_STORE", "redis://:a%40b@other.test")
    expected = StoreSettings("other.test", password="a@b", grace=1)
    assert read(tmp_path, "{url: 'redis://store.test', grace: 1s}") == expected
    assert with_store_variable(Config()).store.host == "other.test"
    monkeypatch.setenv("OUTGATE_STORE", "redis://:hunter2/x@other.test")
    with pytest.raises(OutgateError, match="OUTGATE_STORE") as raised:
        with_store_variable(Config())
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("redis://:hunter2@store.test", "holds a password"),
        ("redis://store.test?password=hunter2", "only a database's number"),
        ("hunter2", "not a Valkey or Redis URL"),
        ("redis://store.test:hunter2", "no valid host"),
        ("{grace: 5m}", "no `url`"),
        ("{url: 'redis://s.test', password: hunter2}", "needs one source"),
        ("{url: 'redis://s.test', password: {hunter2}}", "not known"),
        ("{url: 'redis://s.test', user: gate}", "no password"),
        ("{url: 'redis://s.test', ca: config.yaml}", "rediss://"),
        ("{url: 'rediss://s.test', ca: nothing.pem}", "not a file"),
        ("{url: 'redis://s.test', grace: soon}", "takes a time"),
        ("{url: 'redis://s.test', grace: 2d}", "at most 6h"),
    ],
)
def test_a_mistake_is_named_and_no_password_is(tmp_path, section, words):
    with pytest.raises(OutgateError, match=words) as raised:
        read(tmp_path, section)
    assert "hunter2" not in str(raised.value)
