"""Streams, buffers and filters the bodies of inspected requests and responses, within their caps."""
