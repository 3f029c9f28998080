"""What a sample costs at the real models' sizes. A change that adds arithmetic, launches or waits shows here."""

import pytest

from omni_rollout.bench import blocks, counts

# Teraflops and launches for a sample, and the waits for a whole group, which fill a model's tables once.
CEILINGS = {
    "qwen_image_flow_grpo": (310, 10_800, 1 / 16),
    "sd35_flow_grpo": (16.7, 3_300, 0),
    "flux_mix_grpo": (937, 8_000, 0),
    "wan22_dance_grpo": (645, 7_100, 1 / 8),
}


def test_the_work_of_a_sample_does_not_grow(tiny_qwen):
    for row in counts.measure(tiny_qwen, 1, [(recipe, "ours") for recipe in CEILINGS])["rows"]:
        teraflops, launches, waits = CEILINGS[row["recipe"]]
        assert row["teraflops"] == pytest.approx(0.98 * teraflops, abs=0.02 * teraflops), row
        assert (0 < row["launches"] <= launches, row["waits"] <= waits, row["graph_breaks"]) == (True, True, 0), row


# GB that our blocks move, and those under fp8; and their speeds against diffusers'.
BLOCKS = {
    "qwen_image_flow_grpo": ((11.7, 9.1), (1.18, 1.69)),
    "sd35_flow_grpo": ((15.1, 14.4), (1.13, 1.3)),
    "wan22_dance_grpo": ((4.9, 6.2), (1.10, 1.44)),
    "flux_mix_grpo": ((16.2, 18.5), (1.04, 1.34)),
    "ltx2_flow_grpo": ((36.1, 31.4), (1.18, 1.55)),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", BLOCKS)
def test_the_traffic_of_a_block_does_not_grow(tiny_qwen, recipe):
    _, *rows = blocks.measure(tiny_qwen, 1, [recipe])["rows"]
    for row, gigabytes, speed in zip(rows, *BLOCKS[recipe], strict=True):
        # Far less would mean that the count has lost some kernels.
        assert 0.9 * gigabytes < row["GB"] <= gigabytes, row
        assert row["speed in all steps"] >= speed, row
        assert row["of them masked"] < 0.02 * row["ms"], row
