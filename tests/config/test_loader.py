import hashlib
import re
from pathlib import Path

import pytest

from outgate.base.capacity import Caps
from outgate.base.errors import OutgateError
from outgate.config import Config, load_config

TOKEN = "0123456789abcdef" * 2
HASH = hashlib.sha256(TOKEN.encode()).hexdigest()


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("GOOD", TOKEN)
    monkeypatch.setenv("WEAK", "s3cret" * 8)
    (tmp_path / "token").write_text(TOKEN[::-1] + "\r\n")
    (tmp_path / "ceiling.yaml").write_text("version: 1\nallow: [a.test]\n")

    def load(text):
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml")

    return load


def test_only_the_version_is_needed(load):
    assert load("version: 1") == Config()
    for text in ("", "dns: off", "version: 2"):
        with pytest.raises(OutgateError, match="`version: 1`"):
            load(text)


def test_the_documented_example(load, tmp_path, monkeypatch):
    monkeypatch.setenv("CI_TOKEN", TOKEN)
    page = (Path(__file__).parents[2] / "docs/reference/config.md").read_text()
    config = load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert (str(config.listen), config.dns, config.drain) == ("0.0.0.0:8080", None, 30)
    assert (config.policy, config.admin_tls.key) == (tmp_path / "policy.yaml", tmp_path / "tls/key.pem")
    assert config.caps == Caps(sessions=5000, bandwidth=200 << 20)
    assert (config.advertise, str(config.upstream_dns[0])) == ("gateway.example.com:8080", "10.0.0.2:53")
    ci, oncall, board = config.tokens
    assert (ci.token_hash.hex(), ci.ceiling.name) == (HASH, "ceiling")
    assert oncall.token_hash == hashlib.sha256(TOKEN[::-1].encode()).digest()
    assert (board.name, board.role) == ("board", "viewer")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("lisen: 127.0.0.1:1", "use listen"),
        ("listen: off", "needs a port"),
        ("allow_from: [10.0.0.1/8]", "write 10.0.0.0/8"),
        ("upstream_dns: 10.0.0.2:0", "port 0"),
        ("drain: -1", "10s"),
        ("advertise: gateway.test", "HOST:PORT"),
        ("advertise: 0.0.0.0:8080", "HOST:PORT"),
        ("caps: {sessions: 0}", "above 0"),
        ("caps: {bandwidth: 5MiB}", "200MiB/s"),
        ("admin_tls: {key: k.pem}", "both"),
        ("tokens: [a]", "takes names"),
        ("tokens: {a: s3cret}", "needs lines"),
        ("tokens: {a: {env: GOOD}}", "no `role`"),
        ("tokens: {a: {role: viewer}}", "one source"),
        ("tokens: {a: {role: viewer, env: GOOD, file: token}}", "one source"),
        ("tokens: {a: {role: viewer, env: WEAK}}", "is weak"),
        ("tokens: {a: {role: viewer, env: s3cret}}", "not set"),
        ("tokens: {a: {role: viewer, file: s3cret}}", "cannot be read"),
        ("tokens: {a: {role: viewer, sha256: s3cret}}", "64 hex digits"),
        (f"tokens: {{a: {{role: viewer, sha256: {hashlib.sha256().hexdigest()}}}}}", "empty token"),
        (f"tokens: {{a: {{role: viewer, env: GOOD}}, b: {{role: admin, sha256: {HASH}}}}}", "same token"),
        ("tokens: {admin: {role: admin, env: GOOD}}", "choose another"),
        ("tokens: {a: {role: admin, env: GOOD, ceiling: ceiling.yaml}}", "only an orchestrator"),
        ("tokens: {a: {role: orchestrator, env: GOOD, ceiling: none.yaml}}", "Cannot read"),
        ("tokens: {a: {role: orchestrator, env: GOOD, ceiling: }}", "is empty"),
    ],
)
def test_an_error_has_a_line_and_a_fix_and_no_secret(load, line, words):
    with pytest.raises(OutgateError, match=rf"config\.yaml:2: .*{re.escape(words)}") as raised:
        load(f"version: 1\n{line}\n")
    assert "s3cret" not in str(raised.value)


def test_flags_win_over_variables_which_win_over_the_file(gateway, tmp_path):
    for name in ("file", "variable"):
        (tmp_path / f"{name}.yaml").write_text(f"version: 1\nallow: [{name}.test]\n")
    config = tmp_path / "config.yaml"
    config.write_text(
        "version: 1\nadmin: off\ndry_run: true\npolicy: file.yaml\ncaps: {sessions: 1}\n"
        f"tokens: {{ci: {{role: admin, sha256: {HASH}}}}}\n"
    )
    variables = {"OUTGATE_CONFIG": config, "OUTGATE_POLICY": tmp_path / "variable.yaml"}
    gate = gateway(None, env={**variables, "OUTGATE_ADMIN": "off"})  # the lab passes --admin

    def call(path, **body):
        return gate.api("POST", path, token=TOKEN, json=body)

    verdicts = [call("/v1/check", url=f"{name}.test").json()["verdict"] for name in ("variable", "file")]
    assert verdicts == ["allow", "would_deny"]
    assert [call("/v1/sessions", policy="version: 1").status_code for _ in range(2)] == [201, 429]
