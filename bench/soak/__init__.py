"""A mixed soak of one `outgate serve` in the sealed lab: `uv run python -m bench.soak --help`.

rig.py       the gateway, its origins, and the tally of what clients were told
traffic.py   normal traffic, and changes to sessions and the policy
faults.py    faults that run beside that traffic, and outages between its rounds
rounds.py    runs them, and samples the gateway at rest
verdict.py   whether the samples are flat and the journal is whole
"""
