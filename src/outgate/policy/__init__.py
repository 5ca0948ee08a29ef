"""Internal. Policies, the address guard and the decision function. Nothing here does network I/O.

Read `engine` first: it decides under one policy, and `layers` combines the policies of a session. `hosts` and
`normalization` canonicalise a request, `address_guard` stops SSRF, and `obligation_matching` adds secrets,
content rules and approvals. `loader` and `rule_parser` turn a file into the `rules` that they all use.
"""
