name: GPU

on:
  workflow_dispatch:
    inputs:
      model:
        description: A Qwen-Image checkpoint for tests/e2e/server and the benchmark. Empty means a tiny random one.
        required: false

permissions:
  contents: read

jobs:
  test-and-benchmark:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    env:
      MODEL: ${{ inputs.model }}
    steps:
      - uses: actions/checkout@v4
      - run: make install .venv/browser
      - run: .venv/bin/omni-rollout doctor
      - run: .venv/bin/pytest tests/e2e ${MODEL:+--model "$MODEL"}
      - run: .venv/bin/omni-rollout bench --json bench.json dtype=bfloat16 ${MODEL:+--model "$MODEL"}
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: benchmark
          path: bench.json
