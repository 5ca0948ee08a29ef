"""Runs cells: the supervisor, and a cell's files, network, resource limits and runtimes. Internal."""
