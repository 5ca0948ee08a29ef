"""Detectors that raise a finding when a session behaves suspiciously."""
