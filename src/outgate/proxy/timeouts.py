"""How long the proxy waits for each thing, in seconds. No peer can hold it for longer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Timeouts:
    opening: float = 30  # for each of a new client's CONNECT, ClientHello, handshake and first request
    server_first: float = 2  # in dry-run, until a silent client is taken to be waiting for a greeting
    decision: float = 30  # for a lookup, and for a hook of the addon with its lookups
    body: float = 600  # for a request's body that must be read before it is judged
    drain: float = 600  # for the rest of a refused body, if its client reads no answer before
    dial: float = 20  # for an origin's TCP connection, and again for its TLS handshake
    expect: float = 0.5  # for an origin's "100 Continue", before the gateway sends its own
    idle: float = 120  # between requests, and for the last bytes of a closing connection
    half_closed: float = 600  # of silence, once one side has finished sending
    silence: float = 3600  # of silence in a tunnel, a request or a WebSocket
    sweep: float = 1  # how often the long waits are checked
