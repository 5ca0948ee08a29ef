version: 1
name: default
include:
  - included.yaml
  - {preset: pypi, hosts: [index.test]}
allow:
  - origin.test
  - {host: "*.cdn.test", methods: [GET], paths: ["/assets/**"]}
  - {host: hooks.test, methods: [POST], approval: always}
  - {host: git.test, push: {refs: ["refs/heads/agent/**"]}}
  - {host: ssh.test, ports: [22], handling: raw}
  - raw.test
deny:
  - {host: origin.test, paths: ["/admin/**"]}
limits: {requests: 600/min}
