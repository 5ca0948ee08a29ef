"""Internal. What every package may use: errors, units, YAML, sockets, Linux calls, the state directory."""
