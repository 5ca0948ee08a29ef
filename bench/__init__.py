"""Outgate beside Squid, stock mitmdump and dnsmasq, in the sealed lab: `uv run python -m bench --help`.

works.py      the workloads: who takes part, and what is measured. Add a new one here
rounds.py     runs a work's entrants in turn, round after round
report.py     medians, spread, p99, ratios and targets, as Markdown or JSON
stage.py      the sealed lab, with nginx and the DNS server in its world
programs/     one module for each program that is started
traffic.py    the works that load a server; web_client.py and dns_client.py make and verify the load
decisions.py  the decision function alone
leaks.py      the leak guard alone: its cost, and its alarms on source trees
startup.py    commands from start to exit
"""
