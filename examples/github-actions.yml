# Copy this to .github/workflows/, and ci-policy.yaml to .github/outgate.yaml.
name: test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false # or the job's token would be left in the workspace

      - name: Install Outgate
        env:
          OUTGATE_SOURCE: ${{ vars.OUTGATE_SOURCE }} # what pip installs: git+URL@COMMIT, or a wheel's URL
        run: |
          sudo apt-get update
          sudo apt-get install -y bubblewrap busybox-static catatonit iproute2 nftables python3-venv runsc
          sudo python3 -m venv /opt/outgate
          sudo /opt/outgate/bin/pip install "$OUTGATE_SOURCE"

      - name: Test in a cell
        run: |
          # The runner obeys lines such as ::add-mask:: in a step's output, and the cell writes that output.
          resume=$(openssl rand -hex 16)
          echo "::stop-commands::$resume"
          trap 'printf "\n::%s::\n" "$resume"' EXIT
          sudo /opt/outgate/bin/outgate run \
            --policy .github/outgate.yaml --workspace . --timeout 25m \
            --state-dir "$RUNNER_TEMP/outgate" --summary "$GITHUB_STEP_SUMMARY" \
            --label "run=$GITHUB_RUN_ID" --env CI=true \
            -- make test 2>&1

      - name: Export the journal
        if: always()
        run: |
          sudo /opt/outgate/bin/outgate audit export --state-dir "$RUNNER_TEMP/outgate" |
            tee "$RUNNER_TEMP/egress.jsonl" > /dev/null

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: egress
          path: ${{ runner.temp }}/egress.jsonl
