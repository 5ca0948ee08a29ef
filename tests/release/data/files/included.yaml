version: 1
allow:
  - {host: dual.test, handling: tunnel}
