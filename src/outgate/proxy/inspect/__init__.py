"""Carries inspected traffic: it terminates TLS, and takes each request through the pipeline."""
