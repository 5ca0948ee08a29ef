"""A porch and a session for a sandbox that another program started. None of its files is ever opened."""
