"""Limits against a real ledger, with clocks that the tests turn."""

import asyncio
import contextlib
import sqlite3

import pytest

from outgate.base.capacity import Caps
from outgate.policy.address_guard import Guard
from outgate.policy.hosts import parse_host
from outgate.policy.limits import Measure
from outgate.policy.loader import parse_policy
from outgate.policy.model import Connection
from outgate.sessions.errors import StoreUnavailable
from outgate.sessions.limits.limiter import Limiter, NeedsLease
from outgate.sessions.limits.meters import OverLimit
from outgate.sessions.limits.selection import TrafficKind
from outgate.sessions.records import Ending, SessionRecord
from outgate.sessions.session import Session


def policy(limits="", allow="a.test, '*.a.test'"):
    return parse_policy(f"version: 1\nallow: [{allow}]\n" + (limits and f"limits: {{{limits}}}"), "p.yaml")


def session(*args, id="s", **options):
    return Session(id, policy(*args), Guard(()), **options)


class World:
    def __init__(self, store):
        self.store, self.events, self.trips, self.broken = store, [], 0, False
        self.wall, self.ticks = 1e9, 100.0
        self.accounts, self.reset = store.ledger.accounts, store.ledger.reset
        self.processes = []

    async def draw(self, draws, now):
        self.trips += 1
        if self.broken:
            raise StoreUnavailable("broken")
        return await self.store.ledger.draw(draws, now)

    def process(self, **caps):
        def announce(_, fields):
            self.events.append(fields)

        self.processes.append(Limiter(self, announce, Caps(**caps), lambda: self.wall, lambda: self.ticks))
        return self.processes[-1]

    def wait(self, seconds):
        self.wall += seconds
        self.ticks += seconds


@pytest.fixture
async def world(open_store):
    world = World(open_store())
    yield world
    for limiter in world.processes:
        await limiter.close()
    await world.store.close()


async def admit(limiter, who, name="a.test", use=TrafficKind.TUNNEL):
    host = parse_host(name)
    while True:
        try:
            return limiter.admit(who, use, who.decide(Connection(host, 443)), host)
        except NeedsLease as needed:
            await needed.wait()


async def passed(limiter, who, tries, name="a.test"):
    count = 0
    for number in range(tries):
        with contextlib.suppress(OverLimit):
            (await admit(limiter, who, name.format(number))).close()
            count += 1
    return count


async def spent(limiter, who):
    return {(usage.measure, usage.rule): usage.spent for usage in await limiter.usage(who)}


@pytest.mark.parametrize("amount", [1, 3, 50, 600])
async def test_a_rate_is_exact_and_refills(world, amount):
    limiter, who = world.process(), session(f"requests: {amount}/min")
    assert await passed(limiter, who, amount + 20) == amount
    with pytest.raises(OverLimit) as over:
        await admit(limiter, who)
    assert (over.value.decision.reason, over.value.wait) == ("rate_limited", pytest.approx(60 / amount))
    world.wait(3600)
    assert await passed(limiter, who, 1) == 1
    world.wait(3600)  # with a lease in hand, which must not add to the burst
    assert await passed(limiter, who, amount + 20) == amount


async def test_the_store_is_asked_in_batches_and_never_for_defaults(world):
    limiter = world.process()
    assert await passed(limiter, session(), 1000, "n{}.a.test") == 1000
    assert world.trips == 0
    assert await passed(limiter, session("requests: 100000/min", id="t"), 5000) == 5000
    assert 1 <= world.trips <= 3


@pytest.mark.parametrize(("jump", "after"), [(-1e6, 0), (1e6, 3)])
async def test_a_clock_jump_neither_locks_out_nor_gives_more_than_a_burst(world, jump, after):
    assert await passed(world.process(), session("requests: 3/min"), 5) == 3
    world.wall += jump
    limiter, who = world.process(), session("requests: 3/min")
    assert await passed(limiter, who, 5) == after
    world.wait(60)
    assert await passed(limiter, who, 5) == 3


async def test_a_refusal_takes_nothing_from_other_limits(world):
    limiter = world.process()
    who = session("requests: 5/min", "{host: a.test, limits: {requests: 2/min}}, b.test")
    assert await passed(limiter, who, 10) == 2
    assert await passed(limiter, who, 10, "b.test") == 3
    assert await spent(limiter, who) == {("requests", None): 5, ("requests", "a.test"): 2}


async def test_every_matching_rule_applies(world):
    who = session("", "{host: '*.a.test', limits: {requests: 2/min}}, x.a.test")
    assert await passed(world.process(), who, 5, "x.a.test") == 2


async def test_a_ceiling_has_accounts_of_its_own(world):
    who = session("requests: 9/min", ceiling=policy("requests: 4/min"))
    assert await passed(world.process(), who, 20) == 4


async def test_an_update_keeps_what_was_spent_and_voids_the_lease(world):
    limiter, who = world.process(), session("upload: 100MB")
    permit = await admit(limiter, who)
    await permit.up.pay(900)
    who.replace_policy(policy("upload: 1000B"))
    permit.rebind(who.decide(Connection(parse_host("a.test"), 443)))
    await permit.up.pay(100)
    with pytest.raises(OverLimit):
        await permit.up.pay(1)


async def test_a_total_warns_once_a_period_and_can_be_reset(world):
    limiter, who = world.process(), session("download: 1000B/hour")
    for period in (1, 2):
        permit = await admit(limiter, who)
        await permit.down.pay(799)
        assert await spent(limiter, who) == {("download", None): 799}
        assert len(world.events) == period - 1
        await permit.down.pay(201)
        with pytest.raises(OverLimit) as over:
            await admit(limiter, who)
        assert (over.value.decision.reason, over.value.wait) == ("budget_exhausted", 3600)
        assert (await limiter.usage(who))[0].resets_at == world.wall + 3600
        assert [event["action"] for event in world.events] == ["budget_warning"] * period
        world.wait(3600)
    await (await admit(limiter, who)).down.pay(1000)
    await world.process().reset(who, Measure.UPLOAD, "ops")
    assert await passed(limiter, who, 1) == 0
    await world.process().reset(who, None, "ops")
    assert (world.events[-1]["action"], world.events[-1]["actor"]) == ("budget_reset", "ops")
    world.wait(1)
    await (await admit(limiter, who)).down.pay(1000)


async def test_names_are_distinct_across_processes(world):
    who = session("names: 3/hour")
    first, second = world.process(), world.process()
    assert await passed(first, who, 2, "n{}.a.test") == 2
    await first.usage(who)  # settles with the ledger
    assert await passed(second, who, 9, "n{}.a.test") == 3
    assert await passed(second, who, 5, "n0.a.test") == await passed(second, who, 5, "a.test") == 5
    world.wait(3600)
    assert await passed(second, who, 9, "m{}.a.test") == 3


async def test_an_idle_lease_goes_back(world):
    limiter, who = world.process(), session("upload: 1MB")
    await (await admit(limiter, who)).up.pay(10)
    following = asyncio.create_task(limiter.run())
    assert await spent(world.process(), who) != {("upload", None): 10}
    async with asyncio.timeout(30):
        while await spent(world.process(), who) != {("upload", None): 10}:
            await asyncio.sleep(0.1)
    following.cancel()


@pytest.mark.parametrize("dry_run", [False, True])
async def test_without_a_lease_nothing_passes(world, dry_run):
    limiter, who = world.process(), session("requests: 9/min", dry_run=dry_run)
    world.broken = True
    with pytest.raises(OverLimit) as over:
        await admit(limiter, who)
    assert over.value.decision.reason == "store_unavailable"
    world.broken = False
    world.wait(1)
    assert await passed(limiter, who, 1) == 1


@pytest.mark.parametrize(("limits", "size"), [("", 1 << 30), ("journal: 1MB/day", 1_000_000)])
async def test_the_journal_is_charged_after_the_fact(world, limits, size):
    limiter, who = world.process(), session(limits, dry_run=True)
    limiter.charge(who, Measure.JOURNAL, size - 1)
    assert await passed(limiter, who, 1) == 1
    assert limiter.exhausted(who, Measure.JOURNAL) is None
    limiter.charge(who, Measure.JOURNAL, 500)
    assert await passed(limiter, who, 1) == 0
    assert limiter.exhausted(who, Measure.JOURNAL).reason == "budget_exhausted"
    assert await spent(limiter, who) == {("journal", None): size + 499}
    world.wait(86400)
    assert await passed(limiter, who, 1) == 1


@pytest.mark.parametrize(
    ("cap", "use"), [("requests", TrafficKind.REQUEST), ("connections", TrafficKind.TUNNEL)]
)
async def test_a_family_holds_at_most_half_of_a_cap(world, cap, use):
    limiter, parent = world.process(**{cap: 4}), session(dry_run=True)
    permits = [await admit(limiter, parent, use=use) for _ in range(2)]
    with pytest.raises(OverLimit, match="half"):
        await admit(limiter, session(id="child", parent=parent), use=use)
    await admit(limiter, session(id="other"), use=use)
    permits[0].close()
    await admit(limiter, parent, use=use)


async def test_the_cap_on_requests_binds_all_sessions(world):
    limiter = world.process(requests=2)
    for id in "ab":
        await admit(limiter, session(id=id), use=TrafficKind.REQUEST)
    with pytest.raises(OverLimit, match="cap of 2 concurrent requests"):
        await admit(limiter, session(id="c"), use=TrafficKind.REQUEST)


async def test_many_flows_get_no_more_of_the_gateways_bandwidth(world):
    limiter = Limiter(world, None, Caps(bandwidth=1_000_000))
    noisy, quiet = session(id="noisy"), session(id="quiet")
    await (await admit(limiter, noisy)).down.pay(1_000_000)
    flows = [(await admit(limiter, noisy)).down for _ in range(40)]
    crowd = [asyncio.create_task(flow.pay(16384)) for flow in flows]
    await asyncio.sleep(0)
    await (await admit(limiter, quiet)).down.pay(16384)
    assert sum(task.done() for task in crowd) < 20
    await asyncio.gather(*crowd)


@pytest.mark.parametrize("open_store", ["sqlite"], indirect=True)
async def test_accounts_go_with_their_session(world, tmp_path):
    limiter, sessions = world.process(), world.store.sessions
    await sessions.create(SessionRecord("s", "hash", "key", 0, 9, "admin"), {"key": "version: 1"})
    await passed(limiter, session("names: 3"), 1, "x.a.test")
    await limiter.close()

    def rows():
        with contextlib.closing(sqlite3.connect(tmp_path / "sessions.db")) as db:
            return db.execute("SELECT owner FROM accounts UNION ALL SELECT owner FROM names").fetchall()

    await sessions.end("s", Ending.REVOKED, 1)
    assert rows() == [("s",), ("s",)]
    await sessions.purge(2)
    assert rows() == []
