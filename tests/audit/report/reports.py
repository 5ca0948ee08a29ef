"""A signed journal to report on, and a page as a parser sees it."""

from collections import defaultdict
from html.parser import HTMLParser

from outgate.audit.journal.checkpoints import open_signing_key
from outgate.audit.journal.writer import Journal
from outgate.audit.report.builder import build_report
from outgate.audit.report.scope import Scope
from outgate.base.state_dir import StateDir
from tests.audit.journals import NOON


def at(minute):
    return f"2026-01-01T12:{minute:02}:00.000Z"


class Story:
    def __init__(self, path):
        self.state, self.minute = StateDir(path), 0
        key = open_signing_key(self.state)
        self.journal = Journal(self.state.audit, clock=lambda: (NOON + 60 * self.minute) * 10**9, key=key)

    def add(self, minute, kind, session, fields=(), **more):
        self.minute = minute
        id = self.journal.append(kind, session, dict(fields) | more)
        if kind in ("connect", "request") and (dict(fields) | more).get("verdict") != "deny":
            self.journal.append("end", session, {}, id)

    def report(self, **scope):
        self.journal.close()
        return build_report(self.state, Scope(**scope))


class Page(HTMLParser):
    """`text` has that of each section by its id, and the rest under `top`."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text, self._part = [], defaultdict(str), "top"
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag in ("section", "style", "body"):
            self._part = dict(attrs).get("id", "style" if tag == "style" else "top")

    def handle_data(self, data):
        self.text[self._part] += data
