version: 1
program: sh
summary: A shell as an agent
args: [-c]
env: {GREETING: stored}
files: {/etc/agent.conf: "from the profile\n"}
allow:
  - {host: v6.test, methods: [GET]}
keys:
  - secret: AGENT_KEY
    header: x-api-key
    allow: [{host: origin.test, paths: [/keyed]}]
