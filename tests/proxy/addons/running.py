"""Gateways with an addon, and a client for them."""

import ssl
import textwrap

import httpx

POLICY = """
version: 1
allow:
  - {host: origin.test, websocket: true}
  - {host: dual.test, paths: [/echo], methods: [GET]}
  - {host: raw.test, ports: ["1-65535"]}
  - git.test
  - grpc.test
"""


def addon(directory, text, name="addon.py"):
    (path := directory / name).write_text(textwrap.dedent(text))
    return path


def client_of(gate, proxy=None, **options):
    trust = ssl.create_default_context(cafile=gate.ca_path)
    return httpx.Client(proxy=proxy or gate.proxy_url, verify=trust, trust_env=False, timeout=60, **options)


def outcome(response):
    return response.status_code, response.headers.get("x-outgate-reason")
