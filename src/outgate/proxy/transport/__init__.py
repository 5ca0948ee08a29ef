"""Sockets on the event loop, with and without TLS. Nothing here knows HTTP or a policy."""
