# The host and paths are those of the Python package anthropic.
version: 1
summary: Call Anthropic's models; no file uploads, tuning or account changes
secret_hosts: ["api.anthropic.com:443"]
allow:
  - host: "api.anthropic.com:443"
    api: anthropic
    methods: [POST]
    paths:
      - /v1/messages
      - /v1/messages/count_tokens
  - host: "api.anthropic.com:443"
    api: anthropic
    methods: [GET]
    paths:
      - /v1/models
      - "/v1/models/*"
tests:
  - {url: "https://api.anthropic.com/v1/messages?beta=true", method: POST, expect: allow}
  - {url: "https://api.anthropic.com/v1/models", expect: allow}
  - {url: "https://api.anthropic.com/v1/files", method: POST, expect: deny}
  - {url: "https://api.anthropic.com/v1/messages/batches", method: POST, expect: deny}
