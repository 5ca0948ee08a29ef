"""A pytest plugin that writes one JSON line for each phase of each test to the file in $GUARDS_REPORT."""

import json
import os
import sys

_sockets = 0


def _count(event, _):
    global _sockets
    _sockets += event == "socket.__new__"


def pytest_configure():
    sys.addaudithook(_count)


def pytest_runtest_logstart():
    global _sockets
    _sockets = 0


def pytest_runtest_logreport(report):
    phase = {
        "node": report.nodeid,
        "when": report.when,
        "outcome": report.outcome,
        "text": f"{report.longreprtext}\n{report.caplog}\n{report.capstderr}",
        "sockets": _sockets,
    }
    with open(os.environ["GUARDS_REPORT"], "a") as file:
        print(json.dumps(phase), file=file)
