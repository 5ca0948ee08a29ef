import pytest

from outgate.audit.journal.writer import Journal


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "state" / "audit"


@pytest.fixture
def open_journal(directory, monkeypatch):
    monkeypatch.setattr("outgate.audit.journal.writer.SYNC_SECONDS", 0.02)
    opened = []

    def open_one(**options):
        opened.append(Journal(directory, **options))
        return opened[-1]

    yield open_one
    for journal in opened:
        journal.close()
