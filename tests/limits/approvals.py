"""Requests that wait for a person, and what is kept and announced of them."""

import asyncio
import contextlib
import dataclasses
import tempfile
import threading
from pathlib import Path

from outgate.audit.sinks.settings import SinkSettings, SinkType
from outgate.base.state_dir import StateDir
from outgate.control import webhook
from outgate.sessions.approvals import store
from outgate.sessions.approvals.records import Approval, State
from outgate.sessions.sqlite import approvals as sqlite_approvals
from outgate.sessions.sqlite.store import SqliteStore
from tests.lab.waiting import DEADLINE, wait_for
from tests.limits.rows import kept, tried


def approval(number):
    empty = {field.name: () for field in dataclasses.fields(Approval) if field.default is dataclasses.MISSING}
    own = dict.fromkeys(("id", "owner", "covers"), f"a{number}")
    return Approval(**empty | own | {"asked_at": 1.0, "expires_at": 100.0})


def in_store(tmp_path, work):
    async def run():
        state = StateDir(Path(tempfile.mkdtemp(dir=tmp_path)))
        opened = SqliteStore(state)
        try:
            return await work(opened.approvals)
        finally:
            await opened.close()

    return asyncio.run(run())


@tried("requests that wait for approval", store.PendingCaps.total, store.PendingCaps.session, scaled=20)
def _(count, tmp_path):
    async def add(approvals):
        return [await approvals.add(approval(number), store.PendingCaps(total=20)) for number in range(count)]

    kept(sum(in_store(tmp_path, add)), count)


@tried("closed approvals that are kept", store.KEEP_CLOSED, store.KEEP_SECONDS, scaled=10)
def _(count, tmp_path, monkeypatch):
    async def close(approvals):
        for number in range(count):
            await approvals.add(asked := approval(number), store.PendingCaps())
            assert await approvals.replace(dataclasses.replace(asked, state=State.WITHDRAWN, revision=2))
        await approvals.add(approval(count), store.PendingCaps())  # old ones go when a new one comes
        return await approvals.get([approval(number).id for number in range(count)])

    monkeypatch.setattr(sqlite_approvals, "KEEP_CLOSED", 10)
    kept(len(in_store(tmp_path, close)), count)


@tried("posts that wait for the webhook", webhook._BACKLOG)
def _(count, monkeypatch):
    posted, may_post = [], threading.Event()

    def deliver(_, approval):
        posted.append(approval)
        may_post.wait(DEADLINE)
        return ""

    monkeypatch.setattr(webhook.Webhook, "_deliver", deliver)
    with contextlib.closing(webhook.Webhook(SinkSettings("s", SinkType.HTTP), None)) as hook:
        hook.announce("first")
        wait_for(lambda: posted, "the receiver to be stuck")
        for number in range(count):
            hook.announce(number)
        may_post.set()
        wait_for(hook._queue.empty, "the backlog to go")
        hook.announce("last")
        wait_for(lambda: posted[-1] == "last", "the last post")
    kept(len(posted) - 2, count)
