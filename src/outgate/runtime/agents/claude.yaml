# The hosts are those in Claude Code's guide to network configuration, less downloads and telemetry.
# The paths are those that version 2.1 asks for.
version: 1
summary: Claude Code
program: claude
install: npm install -g @anthropic-ai/claude-code
places: [~/.claude/local]
env:
  CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC: "1" # updates, telemetry and error reports
  CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL: "1"
  IS_SANDBOX: "1"
keys:
  - secret: ANTHROPIC_API_KEY
    header: x-api-key
    allow: &api
      - host: api.anthropic.com:443
        api: anthropic
        methods: [POST]
        paths: [/v1/messages, /v1/messages/count_tokens]
      - host: api.anthropic.com:443
        methods: [GET, HEAD]
        paths:
          - /api/hello
          - /api/web/domain_info # asked before each WebFetch
          - /v1/models
          - /v1/models/*
          - /api/claude_code/** # the organisation's settings and limits
          - /api/claude_cli/**
          - /api/claude_cli_profile
          - /api/claude_code_*
          - /api/oauth/**
    files:
      # Answers the first start's questions. Claude Code knows a key by its last 20 characters.
      ~/.claude.json: |
        {"hasCompletedOnboarding": true, "customApiKeyResponses": {"approved": ["er-ANTHROPIC_API_KEY"]}}
  - secret: CLAUDE_CODE_OAUTH_TOKEN # of a subscription, from `claude setup-token`
    allow: *api
    files: &started
      ~/.claude.json: |
        {"hasCompletedOnboarding": true}
login:
  command: [auth, login]
  stored: ~/.claude/.credentials.json
  files: *started
  allow:
    - host: api.anthropic.com:443
      api: anthropic
      methods: [POST]
      paths: [/v1/messages, /v1/messages/count_tokens]
    - {host: "api.anthropic.com:443", methods: [GET, HEAD], paths: [/v1/models, /v1/models/*, /api/**]}
    - {host: "platform.claude.com:443", paths: [/v1/oauth/**]}
    - {host: "claude.ai:443", paths: [/oauth/**, /v1/oauth/**]}
