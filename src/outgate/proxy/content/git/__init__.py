"""`push:` rules: which refs of a git host a session may change."""
