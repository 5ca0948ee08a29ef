# An agent that reads known sites and calls a model, and needs a person's consent for any other site.
# Even a GET can exfiltrate data in its URL, so give this agent nothing that is confidential.
version: 1
name: research-agent

unlisted: ask  # see `outgate approvals watch`
approval: {timeout: 5m}

include:
  - openai
  - huggingface

allow:
  - {host: "*.wikipedia.org:443", methods: [GET, HEAD]}
  - {host: "arxiv.org:443", methods: [GET, HEAD], limits: {requests: 20/min}}

deny:
  # These are denied without asking anyone.
  - "*.corp.example"

limits:
  requests: 600/min
  names: 200/hour  # distinct names, to limit DNS exfiltration
  upload: 500MiB/day

tests:
  - {url: "https://en.wikipedia.org/wiki/Firewall", expect: allow}
  - {url: "https://en.wikipedia.org/w/api.php", method: POST, expect: deny}
  - {url: "https://blog.example.net/", expect: ask}
  - {url: "https://wiki.corp.example/", expect: deny, reason: denied_by_rule}
  - {url: "https://arxiv.org/", address: 10.0.0.5, expect: deny, reason: private_address}
