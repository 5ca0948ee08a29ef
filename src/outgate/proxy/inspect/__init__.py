"""Inspected requests: TLS is terminated, and each request and response is checked."""
