"""Chaining through a parent proxy: which traffic goes there, and the handshake with it."""
