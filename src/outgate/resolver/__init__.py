"""The DNS server, and the upstream lookups that it shares with the dialer. Internal."""
