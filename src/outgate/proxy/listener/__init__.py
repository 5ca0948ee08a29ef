"""Accepts client connections, and reads what each asks for: CONNECT, SOCKS or a cell's captured traffic."""
