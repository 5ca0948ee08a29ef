# The host and paths are those of the Python package cohere.
version: 1
summary: Call Cohere's models; no file uploads, tuning or account changes
secret_hosts: ["api.cohere.com:443"]
allow:
  - host: "api.cohere.com:443"
    api: openai
    methods: [POST]
    paths:
      - /v1/chat
      - /v1/embed
      - /v1/rerank
      - /v2/chat
      - /v2/embed
      - /v2/rerank
      - /v1/tokenize
      - /v1/detokenize
  - host: "api.cohere.com:443"
    api: openai
    methods: [GET]
    paths:
      - /v1/models
      - "/v1/models/*"
tests:
  - {url: "https://api.cohere.com/v2/chat", method: POST, expect: allow}
  - {url: "https://api.cohere.com/v1/models", expect: allow}
  - {url: "https://api.cohere.com/v1/datasets", method: POST, expect: deny}
