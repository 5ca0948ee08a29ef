"""The leak guard knows a secret's values before their first use, and as they change."""

import asyncio
from dataclasses import dataclass, field

from outgate.policy.hosts import parse_host
from outgate.secrets.cache import SecretCache, SharedValue
from outgate.secrets.definitions import AllowedHost, Definition
from outgate.secrets.leaks import loader
from outgate.secrets.leaks.guard import LeakGuard
from outgate.secrets.sources import Source, Value
from outgate.secrets.sources.aws import AwsKeys
from outgate.secrets.sources.errors import SourceFailed
from outgate.secrets.sources.local import File, Variable
from outgate.secrets.sources.oauth2 import OAuth2


@dataclass
class Remote(Source):
    text: str | None = "remote-value-1"
    fetches: int = 0
    hangs: asyncio.Event | None = field(default=None)

    async def fetch(self, web):
        self.fetches += 1
        if self.hangs:
            await self.hangs.wait()
        if self.text is None:
            raise SourceFailed("it is down")
        return Value(self.text)


class Followed:
    def __init__(self, source, ttl=None):
        self.now, self.guard = 0, LeakGuard()
        definition = Definition("KEY", (AllowedHost.parse("api.example.com"),), source, ttl=ttl)
        self.secret_cache = SecretCache([definition], clock=lambda: self.now)
        self.secret_loader = loader.SecretLoader(self.guard, self.secret_cache, lambda: self.now)

    def refuses(self, text, host="other.example"):
        return bool(self.guard.search(text.encode(), parse_host(host)))


async def test_a_file_is_read_again_after_its_ttl(tmp_path):
    (path := tmp_path / "key").write_text("the-first-value")
    one = Followed(File(path))
    await one.secret_loader.refresh(remote=False)
    path.write_text("the-second-value")
    assert (
        one.secret_loader.current and one.refuses("the-first-value") and not one.refuses("the-second-value")
    )
    one.now = 60
    assert not one.secret_loader.current
    await one.secret_loader.refresh()
    assert one.refuses("the-first-value") and one.refuses("the-second-value")
    assert not one.refuses("the-second-value", "api.example.com")


async def test_a_remote_source_is_asked_again_only_while_it_fails():
    one = Followed(source := Remote(None))
    await one.secret_loader.refresh()
    assert one.secret_loader.current and source.fetches == 1
    source.text, one.now = "remote-value-1", 60
    await one.secret_loader.refresh()
    await asyncio.gather(*one.secret_loader._loads.values())
    one.now = 100_000
    assert one.secret_loader.current and source.fetches == 2 and one.refuses("remote-value-1")


async def test_a_source_that_hangs_holds_up_traffic_only_once():
    one = Followed(source := Remote(hangs=asyncio.Event()))
    await one.secret_loader.refresh(remote=False)
    assert not one.secret_loader.current
    one.now = loader._WAIT_SECONDS
    await one.secret_loader.refresh()
    assert one.secret_loader.current and not one.refuses("remote-value-1")
    source.hangs.set()
    await one.secret_cache.value("KEY")
    assert one.refuses("remote-value-1")


async def test_nothing_is_minted_for_the_guard_and_the_login_may_go_nowhere(monkeypatch):
    monkeypatch.setenv("CLIENT", "the-client-secret")
    monkeypatch.setattr(OAuth2, "fetch", Remote().fetch)
    one = Followed(OAuth2("https://login.invalid/token", "id", Variable("CLIENT")))
    await one.secret_loader.refresh()
    assert not one.secret_cache.fetches
    assert one.refuses("the-client-secret") and one.refuses("the-client-secret", "api.example.com")


async def test_an_aws_key_is_guarded_and_its_id_is_not(monkeypatch):
    for name, text in {"ID": "the-key-id", "KEY": "the-secret-key", "TOKEN": "the-session-token"}.items():
        monkeypatch.setenv(name, text)
    one = Followed(AwsKeys(*map(Variable, ("ID", "KEY", "TOKEN"))))
    await one.secret_loader.refresh(remote=False)
    assert (
        one.refuses("the-secret-key") and one.refuses("the-session-token") and not one.refuses("the-key-id")
    )


def test_a_value_that_another_worker_used_is_guarded():
    one = Followed(Remote())
    assert not one.refuses("minted-elsewhere")
    one.secret_cache.recent["KEY"].receive(SharedValue(("minted-elsewhere",), 1))
    assert one.refuses("minted-elsewhere")


async def test_replaced_values_are_guarded_up_to_a_number():
    one = Followed(source := Remote(), ttl=0)
    for number in range(loader.KEPT_VALUES + 1):
        source.text = f"value-{number:04}"
        await one.secret_cache.value("KEY")
    assert not one.refuses("value-0000") and one.refuses("value-0001") and one.refuses(source.text)


async def test_a_missing_file_is_tried_every_minute_whatever_its_ttl(tmp_path):
    one = Followed(File(path := tmp_path / "key"), ttl=86400)
    await one.secret_loader.refresh()
    path.write_text("the-late-value")
    one.now = 60
    await one.secret_loader.refresh()
    assert one.refuses("the-late-value")
    one.now = 120
    assert one.secret_loader.current


async def test_a_value_too_short_to_be_used_is_guarded_in_no_encoding(tmp_path):
    for value, guarded in (("1234", False), ("12345678", True)):
        (path := tmp_path / "key").write_text(value)
        one = Followed(File(path))
        await one.secret_loader.refresh()
        assert one.refuses(value.encode().hex()) is guarded
