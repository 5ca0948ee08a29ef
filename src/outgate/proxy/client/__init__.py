"""A client's connection: its slot, its socket, its CONNECT request and its TLS ClientHello."""
