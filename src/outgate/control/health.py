"""The health checks, the metrics and /v1/ca.

The health checks and the metrics need no token, so they name no session, host or path. /v1/ca shows what
clients must trust and which CA signs, so that an operator can follow a rotation.
"""

from aiohttp import web
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from outgate.control import responses
from outgate.control.calls import Call, Services, reply
from outgate.control.problems import Problem


async def healthz(_: Services) -> web.Response:
    """Answer on the loop that carries the traffic, so that a stuck gateway does not answer."""
    return reply(responses.Health(status="alive"))


async def readyz(services: Services) -> web.Response:
    if causes := services.faults():
        raise Problem(503, " ".join(causes))
    return reply(responses.Health(status="ready"))


async def metrics(services: Services) -> web.Response:
    media = "text/plain; version=0.0.4; charset=utf-8"
    return web.Response(body=await services.metrics(), headers={"Content-Type": media})


async def get_ca(call: Call) -> web.Response:
    root = call.services.session_envs.authority.root
    trusted = list(map(_describe, root.trusted))
    return reply(responses.Ca(ca_pem=root.trusted_pem, signer=_describe(root.certificate), trusted=trusted))


def _describe(certificate: x509.Certificate) -> responses.Certificate:
    return responses.Certificate(
        subject=certificate.subject.rfc4514_string(),
        sha256=certificate.fingerprint(hashes.SHA256()).hex(),
        expires_at=certificate.not_valid_after_utc,
    )
