"""The calls that list and release blocked sources: the addresses of sessions that have ended."""

import asyncio
import heapq

from aiohttp import web

from outgate.base.units import moment
from outgate.client import models
from outgate.control import requests, responses
from outgate.control.calls import Call, reply
from outgate.sessions.records import SessionRecord


async def list_blocked_sources(call: Call, query: requests.BlockedQuery) -> web.Response:
    await call.services.registry.sync()
    blocking = list(call.services.registry.sessions.blocking.values())
    visible = (record for record in blocking if record.id > (query.after or "") and call.sees(record))
    found = await asyncio.to_thread(lambda: heapq.nsmallest(query.limit + 1, visible, key=lambda one: one.id))
    page = found[: query.limit]
    following = page[-1].id if len(found) > len(page) else None
    return reply(responses.BlockedPage(blocked=list(map(_describe, page)), next=following))


async def release_sources(call: Call) -> web.Response:
    record = await call.find()
    call.journal_intent(record.id)
    await call.services.lifecycle.release(record.id, call.actor.name)
    return web.Response(status=204)


def _describe(record: SessionRecord) -> models.BlockedSources:
    return models.BlockedSources(
        session=record.id,
        sources=tuple(map(str, record.sources)),
        ended_at=moment(record.ended_at or record.expires_at),
        labels=dict(record.labels),
    )
