# The host and paths are those of the Python package openai.
version: 1
summary: Call OpenAI's models; no file uploads, tuning or account changes
secret_hosts: ["api.openai.com:443"]
allow:
  - host: "api.openai.com:443"
    api: openai
    methods: [POST]
    paths:
      - /v1/responses
      - /v1/responses/compact
      - /v1/responses/input_tokens
      - "/v1/responses/*/cancel"
      - /v1/chat/completions
      - /v1/completions
      - /v1/embeddings
      - /v1/moderations
  - host: "api.openai.com:443"
    api: openai
    methods: [GET]
    paths:
      - /v1/models
      - "/v1/models/*"
      - "/v1/responses/*"
  # The Responses API over a WebSocket.
  - {host: "api.openai.com:443", api: openai, methods: [GET], paths: [/v1/responses], websocket: true}
tests:
  - {url: "https://api.openai.com/v1/responses", method: POST, expect: allow}
  - {url: "https://api.openai.com/v1/chat/completions", method: POST, expect: allow}
  - {url: "https://api.openai.com/v1/models", expect: allow}
  - {url: "https://api.openai.com/v1/files", method: POST, expect: deny}
  - {url: "https://api.openai.com/v1/fine_tuning/jobs", method: POST, expect: deny}
