"""A contract's workspace: copies of its inputs go in, and only its declared outputs come back."""
