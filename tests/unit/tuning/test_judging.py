import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from omni_rollout import InputError, RolloutError
from omni_rollout.files.rows import PromptRow
from omni_rollout.sampling.settings import resolve_settings
from omni_rollout.tuning.advice import advice
from omni_rollout.tuning.comparison import Comparison, fastest_above
from omni_rollout.tuning.reward import Reward, RewardOptions
from omni_rollout.tuning.savings import Saving, savings_for

FULL = [[1, 2, 3, 4], [4, 3, 2, 1], [5, 5, 5, 5]]
TAIL, SHARED = Saving({"tail_steps": 2}), Saving({"share_start": True})
SAMPLE = SimpleNamespace(diffusion_output=torch.zeros(3, 2, 2, dtype=torch.uint8), extra_fields={"audio": None})


def test_the_figures_are_those_worked_by_hand():
    """One swap among four is 1 - 6 * 2 / 60. A group that was flat in full has no order to keep."""
    found = Comparison.of(TAIL, 2.0, [[2, 3, 5, 4], [5, 4, 3, 2], [6, 6, 6, 6]], FULL, FULL)
    assert (found.correlation.mean, found.correlation.error) == pytest.approx((0.9, 0.1))
    assert (found.shift.mean, found.shift.error, found.spread) == pytest.approx((1, 0, 2 / 3 * 1.25**0.5))
    assert found.cells["rank correlation"] == "0.90 ± 0.10"
    assert Comparison.of(TAIL, 2.0, [[0] * 4] * 3, FULL, FULL).correlation.mean == 0


def test_the_fastest_that_keeps_the_order_and_the_spread_is_chosen():
    def chosen(least, *others):
        each = [Comparison.of(saving, speed, own, FULL, FULL) for saving, speed, own in ((Saving(), 1, FULL), *others)]
        return fastest_above(each, least).saving

    swapped, narrow = [[1, 2, 4, 3], *FULL[1:]], [[x / 10 for x in group] for group in FULL]
    assert [chosen(least, (TAIL, 3, swapped), (SHARED, 2, FULL)) for least in (0.85, 0.95)] == [TAIL, SHARED]
    assert chosen(0, (SHARED, 2, narrow)) == chosen(0, (TAIL, 0.9, FULL)) == Saving()


@pytest.mark.parametrize(
    ("given", "is_guided", "count", "last"),
    [
        ({}, True, 10, "share_start=true,guide_tail=false,tail_steps=2,fast_steps=fp8"),
        ({"share_start": True}, False, 5, "tail_steps=2,fast_steps=fp8"),
        ({"sde_window_size": None}, True, 5, "share_start=true,fast_steps=fp8"),
        ({"algorithm": "diffusion_nft"}, True, 3, "fast_steps=fp8"),
    ],
)
def test_only_savings_that_change_something_are_tried_and_each_has_its_counterpart(given, is_guided, count, last):
    settings = resolve_settings({"num_inference_steps": 10, "sde_window_size": 2} | given, {})
    savings = savings_for(settings, is_guided, ["merged", "fp8"])
    assert (savings[0].name, len(savings), savings[-1].name) == ("full", count, last)
    assert all(saving.counterpart in savings for saving in savings)


def scored(function, extra=None):
    with asyncio.Runner() as runner:
        return Reward("mine:score", function).of(PromptRow("a fox", extra=extra or {}), SAMPLE, runner)


def test_a_reward_is_called_as_verl_omni_calls_it():
    seen = []

    async def score(data_source, solution_image, ground_truth, extra_info):
        seen.append((data_source, solution_image.dtype, ground_truth, extra_info.get("split"), "audio" in extra_info))
        return {"score": np.float32(0.5), "other": 1}

    row = {"data_source": "ocr", "reward_model": {"ground_truth": "OPEN"}, "extra_info": {"split": "test"}}
    assert [scored(score, row), scored(score), scored(lambda **_: torch.ones(1))] == [0.5, 0.5, 1]
    assert seen == [("ocr", torch.uint8, "OPEN", "test", True), ("tune", torch.uint8, "a fox", None, True)]


@pytest.mark.parametrize("result", [None, "0.5", float("nan"), {"acc": 1}, [1.0], torch.ones(2)])
def test_what_is_no_number_is_named(result):
    with pytest.raises(RolloutError, match="mine:score returned"):
        scored(lambda **_: result)


@pytest.mark.parametrize("name", ["math", "math:pi", "math:nothing", "no_such_module:score", "no_such_file.py:score"])
def test_a_reward_that_cannot_be_loaded_is_refused(name):
    with pytest.raises(InputError, match="--reward"):
        Reward.load(RewardOptions(name))


def test_a_reward_gets_the_arguments_that_it_declares_and_the_data_sets_own_fields():
    assert scored(lambda solution_image: solution_image.numel()) == 12
    assert scored(lambda extra_info: len(extra_info["prompt"])) == len("a fox")
    assert scored(lambda extra_info: len(extra_info["prompt"]), {"extra_info": {"prompt": "own"}}) == len("own")


def test_a_reward_that_calls_a_server_gets_its_address_or_is_refused_before_any_sampling(tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def routed(solution_image, reward_router_address, reward_model_tokenizer=None, model_name=None): ...\n"
        "def direct(solution_image, server_url, scale): ..."
    )
    routed = Reward.load(RewardOptions(f"{file}:routed", "http://localhost:1/", "judge"))
    assert routed.arguments == {"reward_router_address": "localhost:1", "model_name": "judge"}
    direct = Reward.load(RewardOptions(f"{file}:direct", "localhost:1/score", None, {"scale": 2}))
    assert direct.arguments == {"server_url": "http://localhost:1/score", "scale": 2}
    for options, message in (
        (RewardOptions(f"{file}:routed"), "needs reward_router_address; give it with --reward-address"),
        (RewardOptions(f"{file}:direct", "localhost:1"), "needs scale; give it with --reward-arg scale=VALUE"),
        (RewardOptions(f"{file}:direct", "localhost:1", None, {"scal": 2}), "no argument 'scal'; did you mean 'scale'"),
    ):
        with pytest.raises(InputError, match=message):
            Reward.load(options)


def test_the_advice_says_what_each_figure_is_against():
    narrower = [[0.7 * x for x in group] for group in FULL]
    full, chosen = (
        Comparison.of(Saving(), 1, FULL, FULL, FULL),
        Comparison.of(SHARED | TAIL, 2, narrower, narrower, FULL),
    )
    said = " ".join(advice(full, chosen, 0.9))
    assert "1.00 ± 0.00, against share_start=true." in said
    assert "Against full, the spread in a group changes by -30%" in said
    assert chosen.cells["against"] == "share_start=true"
