"""Extracts the answer for one name from upstream responses.

Only the CNAME chain that starts at the queried name counts. Records about other names, and the authority and
additional sections, are never kept, which stops cache poisoning. The chain is flattened, so its targets need
no rule and never reach a client.
"""

import ipaddress
from dataclasses import dataclass
from enum import Enum, auto

import dns.message
import dns.name
import dns.rcode
from dns.rdata import Rdata
from dns.rdataclass import IN
from dns.rdatatype import RdataType
from dns.rdtypes.svcbbase import MandatoryParam, ParamKey, SVCBBase

from outgate.policy.hosts import IPAddress
from outgate.resolver.upstream import UpstreamFailed, Upstreams

A, AAAA = int(RdataType.A), int(RdataType.AAAA)

MAX_CNAMES = 16
MAX_RECORDS = 128
MIN_TTL = 1
MAX_TTL = 3600
MAX_NEGATIVE_TTL = 300
NEGATIVE_TTL_WITHOUT_SOA = 5

_HINTS = (ParamKey.IPV4HINT, ParamKey.IPV6HINT)


class Outcome(Enum):
    EXISTS = auto()  # the name exists, with or without records of this type
    NO_SUCH_NAME = auto()
    FAILED = auto()
    TIMED_OUT = auto()


@dataclass(frozen=True, slots=True)
class Answer:
    """The records of one name and type, before any session's address check."""

    outcome: Outcome
    ttl: int
    records: tuple[bytes, ...] = ()  # each record's data, in wire format
    addresses: tuple[IPAddress, ...] = ()  # the same records parsed, for A and AAAA
    cause: str = ""  # why the lookup failed, as a clause


async def resolve(upstreams: Upstreams, name: str, record_type: int) -> Answer:
    """Query upstream, and again wherever a response leaves the chain unfinished. Raises UpstreamFailed."""
    wanted = RdataType.make(record_type)
    chain = [dns.name.from_text(name)]
    ttl = MAX_TTL
    while True:
        asked = chain[-1]
        response = await upstreams.ask(asked, wanted)
        while wanted != RdataType.CNAME and (
            alias := response.get_rrset(response.answer, chain[-1], IN, RdataType.CNAME)
        ):
            if alias[0].target in chain or len(chain) > MAX_CNAMES:
                raise UpstreamFailed(f"its CNAME chain loops or has more than {MAX_CNAMES} links")
            chain.append(alias[0].target)
            ttl = min(ttl, alias.ttl)
        soa_ttl = _soa_ttl(response, chain[-1])
        negative_ttl = min(ttl, NEGATIVE_TTL_WITHOUT_SOA if soa_ttl is None else soa_ttl, MAX_NEGATIVE_TTL)
        if response.rcode() == dns.rcode.NXDOMAIN:
            return Answer(Outcome.NO_SUCH_NAME, max(negative_ttl, MIN_TTL))
        if found := response.get_rrset(response.answer, chain[-1], IN, wanted):
            records = tuple(_without_hints(rdata).to_wire() or b"" for rdata in list(found)[:MAX_RECORDS])
            addresses = tuple(map(ipaddress.ip_address, records)) if wanted in (A, AAAA) else ()
            return Answer(Outcome.EXISTS, max(min(ttl, found.ttl), MIN_TTL), records, addresses)
        if chain[-1] == asked or soa_ttl is not None:
            return Answer(Outcome.EXISTS, max(negative_ttl, MIN_TTL))


def _soa_ttl(response: dns.message.Message, name: dns.name.Name) -> int | None:
    """Return the negative-caching TTL (RFC 2308) of the zone of `name`, if the response gives one."""
    for rrset in response.authority:
        if rrset.rdtype == RdataType.SOA and name.is_subdomain(rrset.name):
            return int(min(rrset.ttl, rrset[0].minimum))
    return None


def _without_hints(rdata: Rdata) -> Rdata:
    """Remove the address hints from SVCB and HTTPS records.

    Hints would carry addresses past the SSRF and DNS rebinding checks. Without them, clients ask for A and
    AAAA.
    """
    if not isinstance(rdata, SVCBBase):
        return rdata
    params = {key: value for key, value in rdata.params.items() if key not in _HINTS}
    mandatory = params.pop(ParamKey.MANDATORY, None)
    if mandatory and (keys := [key for key in mandatory.keys if key not in _HINTS]):
        params[ParamKey.MANDATORY] = MandatoryParam(keys)  # type: ignore[no-untyped-call]
    return rdata.replace(params=params)
