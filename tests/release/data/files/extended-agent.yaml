version: 1
extends: claude
args: [--model, opus]
allow:
  - {host: api.example.com, methods: [GET]}
