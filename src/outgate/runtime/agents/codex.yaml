# The hosts and paths are those that Codex CLI 0.177 uses for the model and for logging in.
version: 1
summary: Codex CLI
program: codex
install: npm install -g @openai/codex
marker: codex-package.json
env:
  CODEX_SQLITE_HOME: /tmp/codex-state # two gVisor cells on one home do not see each other's locks
files:
  # Its lowest layer of settings, so ~/.codex/config.toml and -c both win over it.
  /etc/codex/config.toml: |
    sandbox_mode = "danger-full-access" # its own sandbox needs namespaces, which a cell refuses
    web_search = "disabled" # the provider runs it; "cached" would still offer the tool
    check_for_update_on_startup = false
    cli_auth_credentials_store = "file"
    analytics.enabled = false
    tui.show_tooltips = false
    features.plugins = false
    features.apps = false
    features.image_generation = false
    model_providers.outgate.name = "OpenAI"
    model_providers.outgate.base_url = "https://api.openai.com/v1"
    model_providers.outgate.env_key = "OPENAI_API_KEY"
keys:
  - secret: OPENAI_API_KEY
    variables: [OPENAI_API_KEY, CODEX_API_KEY]
    # The built-in provider asks for a login on a terminal, and sends the key to chatgpt.com too.
    args: [-c, model_provider=outgate]
    allow:
      - {host: "api.openai.com:443", api: openai, methods: [POST], paths: [/v1/responses, /v1/responses/compact]}
      - {host: "api.openai.com:443", methods: [GET], paths: [/v1/models, /v1/models/*]}
login:
  command: [login, --device-auth]
  stored: ~/.codex/auth.json
  allow:
    - {host: "auth.openai.com:443", paths: [/oauth/**, /api/accounts/**]}
    - {host: "chatgpt.com:443", api: openai, paths: [/backend-api/codex/**, /backend-api/wham/**], websocket: true}
