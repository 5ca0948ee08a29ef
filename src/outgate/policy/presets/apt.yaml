version: 1
summary: Update and install from an APT archive; no uploads
allow:
  - methods: [GET, HEAD]
    paths:
      - "/**/dists/**"
      - "/**/pool/**"
      # A flat archive has neither directory.
      - "/**/InRelease"
      - "/**/Release*"
      - "/**/Packages*"
      - "/**/Sources*"
      - "/**/Contents-*"
      - "/**/by-hash/**"
      - "/**/*.deb"
tests:
  - {path: /dists/stable/InRelease, expect: allow}
  - {path: /archive/dists/stable/main/binary-amd64/by-hash/SHA256/0a1b, expect: allow}
  - {path: /pool/main/s/some/some_1.0%2b1%7e2_amd64.deb, expect: allow}
  - {path: /flat/./Packages.gz, expect: allow}
  - {path: /pool/main/s/some/some_1.0_amd64.deb, method: PUT, expect: deny}
