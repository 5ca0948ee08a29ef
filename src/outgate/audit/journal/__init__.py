"""The journal's files: writing, the hash chain, checkpoints, recovery and reading."""
