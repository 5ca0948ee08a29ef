"""Internal. Fetches secrets, attaches them to requests, scrubs them from responses and detects leaks."""
