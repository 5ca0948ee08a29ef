from outgate.runtime import doctor
from outgate.runtime.backends import landlock
from outgate.runtime.backends.namespace import Namespace
from outgate.runtime.network import namespace


def test_what_a_runtime_must_do_without_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(namespace, "unavailable", lambda: None)
    monkeypatch.setattr(Namespace, "unavailable", lambda _: None)
    monkeypatch.setattr(doctor, "_start_cell", lambda *_: None)
    monkeypatch.setattr(landlock, "guards_sockets", lambda: False)
    found = doctor._runtime(tmp_path, Namespace(), tmp_path)
    assert found.works and "cannot use Unix sockets" in found.detail
