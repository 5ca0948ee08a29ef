# For an index at https://HOST/PREFIX/simple/, give HOST/PREFIX, since its files lie beside simple/.
# Many indexes keep their files on a second host, so give that too.
version: 1
summary: Install from a Python package index (pip, uv, Poetry); no uploads
allow:
  - methods: [GET, HEAD]
    paths:
      # Project pages. Their directory's name is the index's choice, but each ends in a slash.
      - "/**/"
      - "/**/simple/*"
      - "/**/index.html"
      - "/**/json"
      # Wheels, source archives, and the metadata that is served beside them.
      - "/**/*.whl"
      - "/**/*.tar.*"
      - "/**/*.tgz"
      - "/**/*.zip"
      - "/**/*.metadata"
tests:
  - {path: /simple/some-project/, expect: allow}
  - {path: /packages/ab/cd/some_project-1.0-py3-none-any.whl, expect: allow}
  - {path: /packages/ab/cd/some_project-1.0-py3-none-any.whl.metadata, expect: allow}
  - {path: /packages/some_project-1.0%2Bcpu.tar.gz, method: HEAD, expect: allow}
  - {path: /legacy/, method: POST, expect: deny}
  - {path: /, method: POST, expect: deny}
