"""Content rules, which judge a request by its body: MCP tools, git pushes and model APIs. See `rules`."""
