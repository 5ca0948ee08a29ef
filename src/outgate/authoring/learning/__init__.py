"""Learns a policy from a journal. Hosts, methods and paths were chosen by a client, and are untrusted.

`survey` reads the journal once and spools its traffic. `preset_matching` gives what it can to presets,
`rules` makes entries for the rest, and `refusals` denies again what was denied on purpose. `draft` writes the
policy, loads it and replays the traffic through it, so the figures in its header are measured. No name is
looked up.
"""
