name: Weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 300
    strategy:
      fail-fast: false
      matrix:
        target:
          - test-upstream VERSION=0.27.0rc1 AS_OF=2026-08-22
          - test-upstream VERSION=0.28.0
          - test-upstream VERSION=0.30.0
          - test-upstream VERSION=0.32.0rc1
          - test ARGS="-m slow"
          - test-trainer
    steps:
      - name: Make room for the CUDA wheels
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make ${{ matrix.target }}
