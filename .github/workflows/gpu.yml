name: GPU

on:
  workflow_dispatch:
    inputs:
      model:
        description: A full-size Qwen-Image checkpoint to sample, verify and time. Empty means a small random one.
        required: false

permissions:
  contents: read

jobs:
  # For one 80 GB GPU, which holds one copy of Qwen-Image. So no step keeps two awake at once.
  test-and-benchmark:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 240
    env:
      MODEL: ${{ inputs.model }}
    steps:
      - uses: actions/checkout@v4
      - run: make install .venv/browser
      - run: .venv/bin/omni-rollout doctor
      - run: .venv/bin/omni-rollout selftest --config qwen_image_flow_grpo_exact --json selftest.json
      - run: .venv/bin/pytest tests/e2e
        if: ${{ !cancelled() }}
      - name: Sample the full-size model, then replay it
        if: ${{ !cancelled() && inputs.model != '' }}
        run: |
          printf 'a red fox\ntwo boats on a calm lake\n' > "$RUNNER_TEMP/prompts.txt"
          .venv/bin/omni-rollout sample --config qwen_image_flow_grpo --model "$MODEL" -n 4 --no-replay \
            --prompts "$RUNNER_TEMP/prompts.txt" --out "$RUNNER_TEMP/rollouts"
          .venv/bin/omni-rollout verify "$RUNNER_TEMP/rollouts"
      # The stock pipeline's sleep may leave its text encoder on the GPU.
      - run: .venv/bin/omni-rollout bench --json bench.json dtype=bfloat16 ${MODEL:+--model "$MODEL" --no-stock}
        if: ${{ !cancelled() }}
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: reports
          path: |
            selftest.json
            bench.json
