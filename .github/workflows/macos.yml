name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15, macos-26]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: brew install redis
      - run: python -m venv .venv && .venv/bin/pip install --no-cache-dir -e '.[test]'
      # Hosted Macs have 7 GB, no Neural Engine and no dependable GPU. So the tests go through
      # Apple's framework on the CPU, whichever unit they name. With CI unset, those that need a
      # missing program are skipped.
      - name: Test
        run: env -u CI TEST_COMPUTE_UNITS=CPU_ONLY .venv/bin/pytest -n 3
      - name: Go down the real ladder with small models
        if: ${{ !cancelled() }}
        env:
          BUCKETLINE_CLASSIFIER: toy
        run: |
          redis-server --daemonize yes --save ""
          .venv/bin/bucketline check --json --every-candidate > check.json
      - uses: actions/upload-artifact@v5
        if: ${{ !cancelled() }}
        with:
          name: check-${{ matrix.os }}
          path: check.json
