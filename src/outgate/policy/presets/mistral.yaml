# The host and paths are those of the Python package mistralai.
version: 1
summary: Call Mistral's models; no file uploads, tuning or account changes
secret_hosts: ["api.mistral.ai:443"]
allow:
  - host: "api.mistral.ai:443"
    api: openai
    methods: [POST]
    paths:
      - /v1/chat/completions
      - /v1/fim/completions
      - /v1/embeddings
      - /v1/moderations
      - /v1/chat/moderations
  - host: "api.mistral.ai:443"
    api: openai
    methods: [GET]
    paths:
      - /v1/models
      - "/v1/models/*"
tests:
  - {url: "https://api.mistral.ai/v1/chat/completions", method: POST, expect: allow}
  - {url: "https://api.mistral.ai/v1/models", expect: allow}
  - {url: "https://api.mistral.ai/v1/files", method: POST, expect: deny}
  - {url: "https://api.mistral.ai/v1/models/some-model", method: DELETE, expect: deny}
