"""The store that a fleet shares, on Valkey or Redis. Only `settings` imports without the client library."""
