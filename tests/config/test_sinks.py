import pytest

from outgate.base.errors import OutgateError
from outgate.config.loader import load_config

SECRET = "hunter2-not-for-logs"


@pytest.fixture
def sinks(tmp_path, monkeypatch):
    monkeypatch.setenv("S", SECRET)
    monkeypatch.setenv("LINES", f"{SECRET}\r\nX-Forged: 1")

    def load(*entries):
        (tmp_path / "outgate.yaml").write_text(
            "version: 1\nsinks:\n" + "".join(f"- {{{e}}}\n" for e in entries)
        )
        return load_config(tmp_path / "outgate.yaml").sinks

    return load


@pytest.mark.parametrize(
    ("type", "given", "url"),
    [
        ("syslog", "TLS://Logs.Example.com", "tls://logs.example.com:6514"),
        ("syslog", "udp://[::1]/", "udp://[::1]:514"),
        ("http", "https://a.test/in?x=1", "https://a.test:443/in?x=1"),
        ("splunk", "https://a.test:8088", "https://a.test:8088/services/collector/event"),
        ("splunk", "https://a.test:8088/services/collector/", "https://a.test:8088/services/collector/event"),
        ("opensearch", "http://a.test:9200/es/?pipeline=p", "http://a.test:9200/es/_bulk?pipeline=p"),
        ("otlp", "http://a.test:4318/v1/logs", "http://a.test:4318/v1/logs"),
    ],
)
def test_a_url_is_completed(sinks, type, given, url):
    [sink] = sinks(f"type: {type}, url: '{given}'" + ", token: {env: S}" * (type != "syslog"))
    assert sink.url == url


def test_a_default_name_follows_only_the_destination(sinks, tmp_path):
    web, file = "type: http, url: 'https://a.test/in'", "type: file, path: Events.jsonl"
    one, two = sinks(web, file)
    changed = "type: http, url: 'https://A.test:443/in?key=2', format: cef, token: {env: S}"
    assert [sink.name for sink in sinks(file, changed)] == [two.name, one.name]
    assert one.name.startswith("http-a.test-") and two.path == tmp_path / "Events.jsonl"
    assert sinks(web.replace("/in", "/out"))[0].name != one.name
    with pytest.raises(OutgateError, match=r":4: two sinks would be named"):
        sinks(web, changed)
    assert sinks(web, changed + ", name: second")[1].name == "second"


def test_checkpoints_pass_a_filter_unless_switched_off(sinks):
    on, off = sinks(
        "type: stdout, filter: {verdict: [deny, would_deny], hosts: '*.example.com'}",
        "type: stdout, name: off, filter: {checkpoints: false}",
    )
    events = [
        {"kind": "checkpoint"},
        {"kind": "dns", "verdict": "deny", "host": "a.example.com"},
        {"kind": "dns", "verdict": "allow", "host": "a.example.com"},
        {"kind": "dns", "verdict": "deny", "host": "a.test"},
    ]
    assert list(map(on.filter, events)) == [True, True, False, False]
    assert list(map(off.filter, events)) == [False, True, True, True]


def test_a_repr_holds_no_secret(sinks):
    web = f"type: http, url: 'https://a.test/{SECRET}', hmac: {{env: S}}, headers: {{X-Key: {{env: S}}}}"
    assert SECRET not in repr(
        sinks(f"{web}, token: {{env: S}}", f"{web}, name: b, username: u, password: {{env: S}}")
    )


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("url: x", "needs a `type`"),
        ("type: splnk", "use splunk"),
        ("type: file", "has no `path`"),
        ("type: stdout, url: x", "not a key of this stdout sink"),
        ("type: stdout, name: ../up", "cannot be named"),
        ("type: stdout, filter: {verdict: denied}", "`verdict` does not know"),
        ("type: stdout, filter: {kind: []}", "`kind` is empty"),
        ("type: syslog, url: 'a.test:514'", "starts with udp://"),
        ("type: syslog, url: 'tcp://a.test:0'", "no valid host and port"),
        ("type: syslog, url: 'tcp://a.test', ca: ca.pem", "needs TLS"),
        ("type: syslog, url: 'tls://a.test', ca: ca.pem", "No such file"),
        ("type: syslog, url: 'tls://a.test', certificate: outgate.yaml", "wrong content"),
        ("type: syslog, url: 'udp://a.test', max_message: 1MiB", "from 1024 to 65000"),
        (f"type: http, url: 'https://u:{SECRET}@a.test'", "cannot hold credentials"),
        (f"type: http, url: 'https://[{SECRET}/'", "no valid host"),
        (f"type: http, url: 'https://a.test', token: {SECRET}", "needs one source"),
        ("type: http, url: 'https://a.test', token: {env: UNSET_HERE}", "not set"),
        ("type: http, url: 'https://a.test', token: {env: LINES}", "one line of ASCII"),
        ("type: http, url: 'https://a.test', headers: {Content-Length: 1}", "Outgate's to set"),
        ("type: http, url: 'https://a.test', username: u", "go together"),
        ("type: otlp, url: 'https://a.test', token: {env: S}, headers: {Authorization: x}", "keep one"),
        ("type: splunk, url: 'https://a.test'", "has no `token`"),
        ("type: elasticsearch, url: 'https://a.test', format: cef", "stores JSON"),
        ("type: elasticsearch, url: 'https://a.test', index: Logs", "cannot be an index"),
    ],
)
def test_a_mistake_gets_its_line_and_fix(sinks, entry, problem):
    with pytest.raises(OutgateError, match=rf"outgate\.yaml:3: .*{problem}") as error:
        sinks(entry)
    assert SECRET not in str(error.value)
