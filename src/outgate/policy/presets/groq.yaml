# The host and paths are those of the Python package groq.
version: 1
summary: Call Groq's models; no file uploads, tuning or account changes
secret_hosts: ["api.groq.com:443"]
allow:
  - host: "api.groq.com:443"
    api: openai
    methods: [POST]
    paths:
      - /openai/v1/chat/completions
      - /openai/v1/embeddings
  - host: "api.groq.com:443"
    api: openai
    methods: [GET]
    paths:
      - /openai/v1/models
      - "/openai/v1/models/**"
tests:
  - {url: "https://api.groq.com/openai/v1/chat/completions", method: POST, expect: allow}
  - {url: "https://api.groq.com/openai/v1/models", expect: allow}
  - {url: "https://api.groq.com/openai/v1/files", method: POST, expect: deny}
  - {url: "https://api.groq.com/openai/v1/batches", method: POST, expect: deny}
