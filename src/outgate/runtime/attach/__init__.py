"""Gives a network and a session to a sandbox that another program started. Its files are never opened."""
