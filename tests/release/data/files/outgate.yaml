version: 1
policy: policy.yaml
caps: {sessions: 500}
journal: {max_age: 30d}
findings:
  drift: {action: record}
tokens:
  ci:
    role: orchestrator
    sha256: 48d60d1b7cdfd69d04c2134ef795b9411c60e811ace73791c4215cc3630b7aba
    ceiling: ceiling.yaml
secrets:
  API_TOKEN: {env: RELEASE_API_TOKEN, hosts: [raw.test]}
sinks:
  - {type: file, name: copy, path: feed.jsonl}
  - {type: http, name: siem, url: "http://203.0.113.20:8088/events"}
