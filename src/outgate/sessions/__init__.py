"""Internal. Identifies clients, and holds each session's policies, limits and approvals.

`identity` maps a client to a `session`. `lifecycle` creates, changes and revokes sessions in the `store`, and
`registry` keeps this process in step with that store.
"""
