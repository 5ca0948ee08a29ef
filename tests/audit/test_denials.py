import pytest

from outgate.audit.events import Kind
from outgate.audit.summaries import MAX_GROUPS, DenialTally
from outgate.base.cell_protocol import Denial

REFUSED = {"host": "a.test", "reason": "host_not_allowed", "verdict": "deny"}
LOOKUP, CONNECTION = (Kind.DNS, REFUSED), (Kind.CONNECT, REFUSED | {"port": 443})


def report(*events):
    tally = DenialTally()
    for event in events:
        tally.add(*event)
    return tally.report()


@pytest.mark.parametrize("events", [(LOOKUP, LOOKUP, CONNECTION), (CONNECTION, LOOKUP)])
def test_a_lookup_is_not_listed_beside_its_connection(events):
    assert report(*events).denials == (Denial("connect", "a.test", 443, "host_not_allowed", "deny", 1),)


def test_a_lookup_refused_for_another_reason_is():
    denials = report(CONNECTION, (Kind.DNS, REFUSED | {"reason": "rate_limited", "count": 5})).denials
    assert [(one.kind, one.count) for one in denials] == [("dns", 5), ("connect", 1)]


def test_invented_names_are_counted_and_crowd_out_no_connection():
    flood = [(Kind.DNS, REFUSED | {"host": f"{n}.test"}) for n in range(MAX_GROUPS + 7)]
    result = report(*flood, CONNECTION, CONNECTION)
    assert (len(result.denials), result.unlisted_count) == (MAX_GROUPS + 1, 7)
    assert result.denials[0].port == 443


def test_protocols_are_told_apart():
    packet = (Kind.CONNECT, CONNECTION[1] | {"protocol": "udp"})
    denials = report(packet, packet, CONNECTION).denials
    assert [(one.protocol, one.count) for one in denials] == [("udp", 2), (None, 1)]
