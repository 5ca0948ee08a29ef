"""`tools:` rules: which tools of an MCP server a session may see and call."""
