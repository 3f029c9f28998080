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
    cases = [*((recipe, "ours") for recipe in CEILINGS), ("qwen_image_flow_grpo", "fp8")]
    found = counts.measure(tiny_qwen, 1, cases)["rows"]
    rows = {row["recipe"]: row for row in found if row["models"] == "ours"}
    rows_of = {row["models"]: row for row in found if row["recipe"] == "qwen_image_flow_grpo"}
    for recipe, (teraflops, launches, waits) in CEILINGS.items():
        row = rows[recipe]
        assert row["teraflops"] == pytest.approx(0.98 * teraflops, abs=0.02 * teraflops), recipe
        assert (0 < row["launches"] <= launches, row["waits"] <= waits, row["graph_breaks"]) == (True, True, 0), row
    floors = {side: rows_of[side]["h100_floor_s"] for side in ("ours", "fp8")}
    assert floors["ours"] > rows_of["ours"]["teraflops"] / 989
    assert floors["ours"] > 1.5 * floors["fp8"] > 1.5 * rows_of["fp8"]["teraflops"] / 1979
    assert rows_of["fp8"]["graph_breaks"] == 0
