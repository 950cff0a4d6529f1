name: macOS

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    # Here the Core ML tests compile and predict through Apple's framework, not the double.
    runs-on: macos-15
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: brew install redis
      - run: python -m venv .venv && .venv/bin/pip install -e '.[test]'
      # CI is unset so that tests which need Valkey are skipped, not failed.
      - run: env -u CI .venv/bin/pytest -n 2
