"""Sinks: the destinations that the journal is exported to, and the delivery to them."""
