version: 1
agent_id: release-notes
sandbox:
  max_runtime_seconds: 1200
  allowed_domains: [origin.test]
