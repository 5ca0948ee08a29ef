"""The calls that show the current state of the gateway, the caller, sessions' budgets and the sinks."""

import time

from aiohttp import web

from outgate.audit.sinks.states import SinkState, sink_states
from outgate.base.state_dir import StateDir
from outgate.base.units import moment
from outgate.base.version import __version__
from outgate.control.calls import Call, reply
from outgate.control.console import schemas
from outgate.control.events import READERS
from outgate.control.sessions import usage_of
from outgate.policy.model import Mode
from outgate.sessions.session import Session


async def get_status(call: Call) -> web.Response:
    default = None
    if session := _visible(call, "default"):
        mode = Mode.DRY_RUN if session.dry_run else Mode.ENFORCE
        default = schemas.DefaultSession(
            policy_name=session.policy.name, mode=mode, connections=call.services.connections(session)
        )
    status = schemas.Status(
        actor=call.actor.name,
        role=call.actor.role,
        version=__version__,
        now=moment(time.time()),
        dry_run=call.services.dry_run,
        faults=call.services.faults(),
        default=default,
    )
    return reply(status)


async def get_usages(call: Call, query: schemas.UsageQuery) -> web.Response:
    sessions = filter(None, (_visible(call, id) for id in dict.fromkeys(query.session)))
    return reply(schemas.SessionUsages(sessions={one.id: await usage_of(call, one) for one in sessions}))


async def list_sinks(call: Call) -> web.Response:
    state = StateDir(call.services.journal_directory.parent)
    states = await call.request.app[READERS].run(lambda: sink_states(state))
    return reply(schemas.Sinks(sinks=list(map(_sink, states))))


def _visible(call: Call, id: str) -> Session | None:
    if id == "default":
        return None if call.confined else call.services.default
    live = call.services.registry.live.get(id)
    return live.session if live and call.sees(live.record) else None


def _sink(sink: SinkState) -> schemas.Sink:
    state = "failing" if sink.failing else "up" if sink.held else "stopped"
    return schemas.Sink.model_validate(vars(sink) | {"state": state})
