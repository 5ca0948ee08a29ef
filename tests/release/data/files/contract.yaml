version: 1
execution_contract:
  identity: {uid: 2000, gid: 2000}
  filesystem:
    readonly_inputs: [input.txt]
    writable_paths: [build/]
    output_allowlist: [build/report.txt]
  network:
    mode: allowlist
    allowed_domains: [origin.test]
  resources:
    disk_mb: 100
    wall_time_seconds: 120
    output_bytes: 5_000_000
