"""Maps each part of a report to the compliance controls that it can be evidence for."""

from outgate.audit.report.tables import Data

_NOTE = (
    "This note is indicative, and is no legal opinion. The report covers only traffic that came to the "
    "gateway, and does not show that any control is met; that is for your auditor or counsel to judge."
)
_MONITORING = "CC7.2 monitoring for anomalies"
_REVIEW = "164.308(a)(1)(ii)(D) review of system activity"
_TRANSMISSION = "CC6.7 restricting the movement of information"
_AUDIT = "164.312(b) audit controls"
_SECURITY = "Art. 32(1)(b) ongoing confidentiality and integrity"
_ACCOUNTABILITY = "Art. 5(2) accountability"
_ACCESS = "164.312(a)(1) access control"
_AUTHORIZATION = "164.308(a)(4)(ii)(B) access authorization"
_GRANTING = "CC6.3 granting, changing and removing access"

_PARTS = {  # SOC 2, HIPAA, GDPR
    "Summary and timeline": ([_MONITORING], [_AUDIT, _REVIEW], [_ACCOUNTABILITY]),
    "Findings": (
        [_MONITORING, "CC7.3 evaluating security events"],
        ["164.308(a)(6)(ii) response and reporting"],
        ["Art. 33(5) documenting breaches"],
    ),
    "Destinations and bytes": (
        [_TRANSMISSION],
        ["164.312(e)(1) transmission security"],
        ["Art. 30(1)(d) categories of recipients"],
    ),
    "Denials": (["CC6.6 boundary protection", _TRANSMISSION], [_ACCESS], [_SECURITY]),
    "Policy versions": (["CC8.1 change management"], [_AUTHORIZATION], [_ACCOUNTABILITY, _SECURITY]),
    "Sessions and cells": (["CC6.1 logical access", _GRANTING], [_ACCESS], [_SECURITY]),
    "Secrets": (["CC6.1 logical access"], [_ACCESS], [_SECURITY]),
    "Approvals": ([_GRANTING], [_AUTHORIZATION], [_ACCOUNTABILITY]),
    "State of the chain": ([_MONITORING], [_AUDIT, "164.312(c)(1) integrity"], [_ACCOUNTABILITY, _SECURITY]),
}


def controls() -> Data:
    rows = [
        {"part": part, "soc2": soc2, "hipaa": hipaa, "gdpr": gdpr}
        for part, (soc2, hipaa, gdpr) in _PARTS.items()
    ]
    return {"note": _NOTE, "rows": rows}
