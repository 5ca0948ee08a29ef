"""Large uploads are findings with no baseline and no config, however they travel."""

import pytest

from outgate.audit.findings.settings import Response, UploadSettings
from outgate.audit.findings.uploads import MAX_HOSTS
from tests.gateway.workers.processes import echo
from tests.lab.hellos import real_hello
from tests.lab.proxy_client import head, read_reply

MB = 1_000_000


def uploads(watch, *sizes, host="a.example.com", apart=0):
    """The hosts of all findings so far."""
    for size in sizes:
        watch.request(host, sent=size)
        watch.watcher.sweep()
        watch.now += apart
    return [one.host for one in watch.found if one.type == "large_upload"]


def test_many_requests_add_up_for_each_host_and_are_reported_once_in_a_window(watching):
    watch = watching()
    assert not uploads(watch, *[MB] * 52, apart=30)
    assert not uploads(watch, 52 * MB, host="b.example.com")
    assert uploads(watch, MB) == ["a.example.com"]
    assert watch.found[0].evidence["observed"] == 53 * MB
    assert len(uploads(watch, *[60 * MB] * 6, apart=600)) == 1
    assert len(uploads(watch, 60 * MB)) == 2


def test_the_window_slides(watching):
    assert not uploads(watching(), *[20 * MB] * 6, apart=1800)
    watch = watching()
    assert not uploads(watch, 1, apart=3500)
    assert uploads(watch, 30 * MB, 30 * MB, apart=200)


def test_many_hosts_hide_no_upload(watching):
    watch = watching()
    for number in range(MAX_HOSTS):
        assert not uploads(watch, 1, host=f"h{number}.example.com")
    assert uploads(watch, 30 * MB, 30 * MB) == ["a.example.com"]


@pytest.mark.parametrize(
    "settings",
    [UploadSettings(Response.OFF), UploadSettings(size=61 * MB), UploadSettings(ignore=("example.com",))],
)
def test_the_settings_can_excuse_it(watching, settings):
    assert not uploads(watching(large_upload=settings), 60 * MB)
    assert uploads(watching(), 60 * MB)


@pytest.mark.parametrize("handling", ["inspect", "tunnel", "raw"])
def test_60_mb_on_a_connection_that_stays_open_are_a_finding(gateway, raw_origin, handling):
    def swallow(sock):
        while sock.recv(1 << 20):
            pass

    place = f"raw.test:{raw_origin(swallow).port}"
    gate = gateway(f"version: 1\nallow: [{{host: '{place}', handling: {handling}}}]")
    with gate.connect() as sock:
        sock.sendall(head("CONNECT", place))
        assert read_reply(sock).status == 200
        sock.sendall(real_hello("raw.test") if handling == "tunnel" else b"")
        sock.sendall(head("PUT", "/", f"Host: {place}", f"Content-Length: {100 * MB}") + bytes(60 * MB))
        finding = gate.wait_for_event(kind="finding", finding="large_upload", host="raw.test")
        assert not gate.events(kind="end")
    assert 50 << 20 < finding["evidence"]["observed"] < 61 * MB


def test_the_uploads_of_all_workers_add_up(gateway, origin, tmp_path):
    (tmp_path / "config.yaml").write_text("version: 1\nworkers: 2\nfindings: {large_upload: {size: 100kB}}")
    gate = gateway("version: 1\nallow: [origin.test]", "--config", tmp_path / "config.yaml")
    for place in (0, 1):
        echo(gate, place, b"x" * 60_000)
    assert gate.wait_for_event(kind="finding", finding="large_upload")["evidence"]["observed"] > 120_000
