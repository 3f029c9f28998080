"""What a sample costs at the real models' sizes. A change that adds arithmetic, launches or waits shows here."""

import pytest

from omni_rollout.bench import counts

# Teraflops and launches for a sample, and the waits for a whole group, which fill a model's tables once.
CEILINGS = {
    "qwen_image_flow_grpo": (310, 10_800, 1 / 16),
    "sd35_flow_grpo": (17.3, 3_500, 0),
    "flux_mix_grpo": (951, 9_100, 0),
    "wan22_dance_grpo": (660, 8_500, 1 / 8),
}


def test_the_work_of_a_sample_does_not_grow(tiny_qwen):
    rows = {row["recipe"]: row for row in counts.measure(tiny_qwen, 1, sides=[True])["rows"]}
    for recipe, (teraflops, launches, waits) in CEILINGS.items():
        row = rows[recipe]
        assert row["teraflops"] == pytest.approx(0.98 * teraflops, abs=0.02 * teraflops), recipe
        assert (0 < row["launches"] <= launches, row["waits"] <= waits, row["graph_breaks"]) == (True, True, 0), row
