import pytest

from outgate.base.errors import OutgateError
from outgate.config import load_config

URL = "url: http://proxy.test:3128"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("parent_proxy: http://me:hunter2@proxy.test", "cannot hold credentials"),
        ("parent_proxy: me:hunter2@proxy.test", "cannot hold credentials"),
        ("parent_proxy: proxy.test:3128", "needs an http://"),
        ("parent_proxy: socks5h://proxy.test", "`send_names: true`"),
        ("parent_proxy: http://proxy.test/hunter2.pac", "not just a host and a port"),
        ("parent_proxy: {user: me}", "has no `url`"),
        (f"parent_proxy: {{{URL}, user: me}}", "both `user` and `password`"),
        (f"parent_proxy: {{{URL}, user: me, password: hunter2}}", "needs one source"),
        (f"parent_proxy: {{{URL}, user: 'me:hunter2', password: {{env: PATH}}}}", "cannot hold a colon"),
        (f"parent_proxy: {{{URL}, except: ['*']}}", "`except` cannot take"),
        ("parent_proxy: {url: 'socks5://proxy.test', forward_http: true}", "takes no URLs"),
        ("listen_tls: {listen: '0.0.0.0:8443'}", "has no `certificate`"),
        ("proxy_protocol_from: [balancer.test]", "cannot take"),
        ("upstream_dns: ['tls://dns.test']", "write tls://IP"),
        ("upstream_dns: ['https://192.0.2.53']", "write tls://IP"),
        ("upstream_dns: ['tls://192.0.2.53#dns.test', 192.0.2.53]", "mixes tls:// and plain"),
    ],
)
def test_a_mistake_is_named_and_no_password_is(config_file, text, words):
    with pytest.raises(OutgateError) as raised:
        load_config(config_file(text))
    assert words in str(raised.value) and "hunter2" not in str(raised.value)


def test_defaults(config_file, monkeypatch):
    monkeypatch.setenv("PARENT_PASSWORD", "hunter2")
    parent = "parent_proxy: {url: 'SOCKS5://Proxy.test/', user: me, password: {env: PARENT_PASSWORD}}"
    config = load_config(
        config_file(f"{parent}\nupstream_dns:\n- tls://192.0.2.53#DNS.test\n- tls://[::1]:8853")
    )
    assert (config.parent_proxy.host.text, config.parent_proxy.port) == ("proxy.test", 1080)
    assert list(map(str, config.upstream_dns)) == ["tls://192.0.2.53:853#dns.test", "tls://[::1]:8853#::1"]
    assert "hunter2" not in repr(config)
