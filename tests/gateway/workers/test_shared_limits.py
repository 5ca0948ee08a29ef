"""The limits that are too large to reach with real traffic, between three workers' meters."""

import pickle
import time
from collections import Counter

import pytest

from outgate.audit.flood_control import RefusalRates
from outgate.base.capacity import Caps
from outgate.base.errors import OutgateError
from outgate.config import load_config
from outgate.gateway.workers.shared_limits import SharedCounters, SharedLimits
from outgate.policy.address_guard import Guard
from outgate.policy.limits import Measure
from outgate.policy.loader import parse_policy
from outgate.sessions.limits.ledger import Key
from outgate.sessions.limits.limiter import Limiter
from outgate.sessions.limits.meters import Bucket, Gauge, PeriodTotal
from outgate.sessions.limits.selection import DEFAULTS
from outgate.sessions.session import Session

CAPS = Caps(requests=5, bandwidth=1000)


@pytest.fixture
def counters():
    return SharedCounters(3)


@pytest.fixture
def workers(counters):
    return [SharedLimits(CAPS, counters, index) for index in range(3)]


def exchange(workers):
    for index, worker in enumerate(workers):
        updates = pickle.dumps(worker.take_updates())
        for other in workers:
            if other is not worker:
                other.apply(index, pickle.loads(updates))


def meter(worker, kind, measure):
    found = worker.meter(kind, Key("s", False, "", measure), DEFAULTS[measure], lambda *_: None)
    found.available(time.monotonic())
    return found


def session(limits="{}"):
    return Session("s", parse_policy(f"version: 1\nallow: [a.test]\nlimits: {limits}", "a test"), Guard(()))


def test_a_default_total_is_spent_together_warns_once_and_reaches_a_replacement(workers, counters):
    warnings, one = [], session()

    def limiter(shared_limits):
        made = Limiter(None, lambda _, fields: warnings.append(fields), CAPS)
        made.count_with(shared_limits)
        return made

    each = list(map(limiter, workers))
    for index, eighths in ((0, 4), (1, 3), (2, 1)):
        assert not each[index].exhausted(one, Measure.JOURNAL)
        each[index].charge(one, Measure.JOURNAL, eighths << 27)
        exchange(workers)
    assert all(spender.exhausted(one, Measure.JOURNAL) for spender in each)
    assert len(warnings) == 1

    workers[2] = SharedLimits(CAPS, counters, 2)
    workers[0].repeat()
    exchange(workers)
    assert limiter(workers[2]).exhausted(one, Measure.JOURNAL)


def test_a_default_rate_is_spent_together(workers, monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 100.0)
    buckets = [meter(worker, Bucket, Measure.REQUESTS) for worker in workers]
    for bucket in buckets:
        bucket.take(30_000)
    exchange(workers)
    assert [bucket.available(100.0) for bucket in buckets] == [30_000] * 3


def test_a_name_that_two_workers_met_counts_once(workers):
    tallies = [meter(worker, PeriodTotal, Measure.NAMES) for worker in workers]
    for tally, name in zip(tallies, (b"a", b"a", b"b"), strict=True):
        tally.take_name(name)
    exchange(workers)
    assert [tally.spent for tally in tallies] == [2] * 3


def test_what_a_dead_worker_had_open_is_free_again(workers, counters):
    gauges = [meter(worker, Gauge, Measure.CONNECTIONS) for worker in workers]
    gauges[1].take(8192)
    workers[1].requests.take(5)
    exchange(workers)
    assert (gauges[0].available(0), workers[0].requests.available(0)) == (0, 0)
    workers[0].release_worker(1)
    counters.release_worker(1)
    assert (gauges[0].available(0), workers[0].requests.available(0)) == (8192, 5)


def test_the_bandwidth_cap_is_one_for_all(workers):
    caps = [worker.bandwidth[0] for worker in workers]
    for cap, room in zip(caps, (1000, 700, 400), strict=True):
        cap.spent, cap._at = 0, 100.0
        assert cap.available(100.0) == room
        cap.take(300)
    assert caps[0].available(100.5) == 600


def test_an_ended_sessions_meters_go(workers):
    meter(workers[0], Gauge, Measure.CONNECTIONS)
    for left in (1, 0):
        workers[0].forget_ended(lambda _: None)
        assert len(list(workers[0].meters("s"))) == left


def test_refusals_count_together():
    here, there, one = RefusalRates(), RefusalRates(), session("{refusals: 2/hour}")
    here.unshared = Counter()
    assert [here.take(one, "s", 0) for _ in range(2)] == [None, None]
    there.apply_updates(here.take_updates(), 0)
    assert there.take(one, "s", 0) == 1800


@pytest.mark.parametrize("text", ["0", "65", "-1", "1.5", "auto"])
def test_a_bad_number_of_workers_is_refused(tmp_path, text):
    (tmp_path / "c.yaml").write_text(f"version: 1\nworkers: {text}\n")
    with pytest.raises(OutgateError, match=r"`workers` cannot be .* from 1 to 64"):
        load_config(tmp_path / "c.yaml")
