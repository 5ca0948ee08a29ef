"""Accepts client connections: on the proxy's listeners, over SOCKS, or from a cell's captured traffic."""
