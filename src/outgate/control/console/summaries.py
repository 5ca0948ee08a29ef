"""The calls under /v1/recent. Their answers come from a digest, and are built off the event loop."""

import time
from collections.abc import Callable

from aiohttp import web

from outgate.base.units import moment
from outgate.control.calls import Call
from outgate.control.console import schemas
from outgate.control.console.digest import CauseKey, Digest
from outgate.control.console.digest_cache import DIGESTS
from outgate.control.console.periods import STEP_SECONDS, Period
from outgate.control.console.suggested_rules import suggest_rule
from outgate.policy.address_guard import Guard
from outgate.policy.model import Reason, Verdict

MOST_DENIED_HOSTS = 50
MOST_CAUSES = 6  # of one host
_BUSIEST_HOSTS = 10


async def recent_decisions(call: Call, query: schemas.DecisionQuery) -> web.Response:
    def question(digest: Digest, summary: schemas.Summary) -> schemas.Decisions:
        found = digest.decisions(query.verdict, query.kind, query.text.lower().split(), schemas.MOST_ROWS)
        return schemas.Decisions(**dict(summary), decisions=found)

    return await _answer(call, question)


async def recent_findings(call: Call) -> web.Response:
    return await _answer(
        call, lambda digest, read: schemas.Findings(**dict(read), findings=digest.findings())
    )


async def recent_traffic(call: Call, query: schemas.PeriodQuery) -> web.Response:
    return await _answer(call, lambda digest, summary: _traffic(digest, summary, query.period))


async def recent_denials(call: Call, query: schemas.PeriodQuery) -> web.Response:
    return await _answer(call, lambda digest, read: _denials(digest, read, query.period, call.services.guard))


async def _answer(call: Call, question: Callable[[Digest, schemas.Summary], schemas.Summary]) -> web.Response:
    text = await call.request.app[DIGESTS].ask(call, lambda *given: question(*given).model_dump_json())
    return web.json_response(text=text)


def _traffic(digest: Digest, summary: schemas.Summary, period: Period) -> schemas.Traffic:
    now = time.time()
    steps = [schemas.Step(start=moment(at), **counts) for at, counts in digest.all.steps(period, now).items()]
    totals = {host: total for host, series in digest.hosts.items() if (total := series.total(period, now))}
    busiest = sorted(totals, key=lambda host: -sum(totals[host][one] for one in Verdict))[:_BUSIEST_HOSTS]
    hosts = [schemas.HostCounts(host=host, **totals[host]) for host in busiest]
    return schemas.Traffic(**dict(summary), step_seconds=STEP_SECONDS[period], steps=steps, hosts=hosts)


def _denials(digest: Digest, summary: schemas.Summary, period: Period, guard: Guard) -> schemas.Denials:
    now = time.time()
    by_host: dict[str | None, dict[CauseKey, int]] = {}
    for key, cause in digest.causes.items():
        if count := cause.series.total(period, now).total():
            by_host.setdefault(key[0], {})[key] = count

    def described(key: CauseKey, count: int) -> schemas.Cause:
        (_, port, reason, verdict), cause = key, digest.causes[key]
        rule, advice = suggest_rule(cause.last, cause.requests, guard)
        return schemas.Cause(
            port=port, reason=reason, verdict=verdict, count=count, last=cause.last, rule=rule, advice=advice
        )

    hosts = []
    for host, counts in sorted(by_host.items(), key=lambda item: _rank(item[1]))[:MOST_DENIED_HOSTS]:
        # A name's lookup says nothing that the connection to it does not.
        dialled = {key[2:] for key in counts if key[1] is not None}
        informative = [key for key in counts if key[1] is not None or key[2:] not in dialled]
        informative.sort(key=lambda key: _rank({key: counts[key]}))
        causes = [described(key, counts[key]) for key in informative[:MOST_CAUSES]]
        hosts.append(schemas.DeniedHost(host=host, count=sum(counts.values()), causes=causes))
    total = digest.all.total(period, now)
    unlisted = total[Verdict.DENY] + total[Verdict.WOULD_DENY] - sum(host.count for host in hosts)
    return schemas.Denials(**dict(summary), hosts=hosts, unlisted=unlisted)


def _rank(counts: dict[CauseKey, int]) -> tuple[bool, int]:
    """Rank a host by its denials. An attempt on a metadata address comes first, however rare."""
    return all(key[2] != Reason.METADATA_ADDRESS for key in counts), -sum(counts.values())
