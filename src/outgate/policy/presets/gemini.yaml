# The host and paths are those of the Python package google-genai. Vertex AI has other hosts.
version: 1
summary: Call Google's Gemini models; no file uploads, tuning or account changes
secret_hosts: ["generativelanguage.googleapis.com:443"]
allow:
  - host: "generativelanguage.googleapis.com:443"
    api: gemini
    methods: [POST]
    paths:
      - "/v1*/models/*:generateContent"
      - "/v1*/models/*:streamGenerateContent"
      - "/v1*/models/*:countTokens"
      - "/v1*/models/*:embedContent"
      - "/v1*/models/*:batchEmbedContents"
      - "/v1*/interactions"
  - host: "generativelanguage.googleapis.com:443"
    api: gemini
    methods: [GET]
    paths:
      - "/v1*/models"
      - "/v1*/models/*"
      - "/v1*/interactions/*"
tests:
  - {url: "https://generativelanguage.googleapis.com/v1beta/models/some-model:streamGenerateContent?alt=sse", method: POST, expect: allow}
  - {url: "https://generativelanguage.googleapis.com/v1/models/some-model:generateContent", method: POST, expect: allow}
  - {url: "https://generativelanguage.googleapis.com/v1beta/models", expect: allow}
  - {url: "https://generativelanguage.googleapis.com/upload/v1beta/files", method: POST, expect: deny}
  - {url: "https://generativelanguage.googleapis.com/v1beta/tunedModels", method: POST, expect: deny}
