import re

import pytest

from omni_rollout import RolloutError, load_rollouts
from omni_rollout.cli.main import app
from omni_rollout.files.recipes import load_recipe
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.tuning.sampling import Study

MARKUP = "a red circle <script>alert(1)</script>"


def test_a_reward_is_tried_first_and_a_later_failure_keeps_the_samples(tmp_path, monkeypatch, capfd):
    (tmp_path / "prompts.txt").write_text(f"{MARKUP}\na blue square\n")
    (reward := tmp_path / "mine.py").write_text("def score(**_): return 1 / 0")
    arguments = ["tune", "--config=demo", f"--model={TOY_MODEL}", f"--prompts={tmp_path}/prompts.txt", "-n4"]
    arguments += [f"--reward={reward}:score", f"--out={tmp_path}/out", "--min-correlation=-1", "model.lora_rank=2"]
    with pytest.raises(RolloutError, match=r"on the first sample, .*mine.py:score raised ZeroDivisionError"):
        app(arguments, standalone_mode=False)
    assert not list(tmp_path.glob("out/*/groups/*"))
    reward.write_text("def score(ground_truth): return 1 / ('red' in ground_truth)")
    with pytest.raises(RolloutError, match=r"prompt 2 of full, .*mine.py:score raised ZeroDivisionError.* are kept"):
        app(arguments, standalone_mode=False)

    def change(name):
        own, full = (load_rollouts(tmp_path / "out" / x)[0].samples[0].diffusion_output for x in (name, "full"))
        return (own.int() - full.int()).abs().max()

    assert change("fast_steps=merged") <= 1 < min(change("fast_steps=fp8"), change("tail_steps=2"))

    reward.write_text("def score(solution_image): return solution_image.float().mean()")
    monkeypatch.delattr(Study, "_engine")
    monkeypatch.setattr(Study, "seconds", lambda self, saving: 2 - len(saving.options) / 4)
    app(arguments, standalone_mode=False)
    printed = capfd.readouterr().out
    assert re.search(r"\| fast_steps=merged +\| 1.14 +\| 1.00 ± 0.00 ", printed)
    assert re.search(r"\| share_start=true +\| 1.14 +\| other groups", printed)
    overrides = re.findall(r"\+\+\S+", printed)
    sampling = load_recipe("demo", overrides)["rollout"]["engine_kwargs"]["omni_rollout"].get("sampling", {})
    assert overrides
    assert sampling.items() <= {"share_start": True, "guide_tail": False, "tail_steps": 2}.items()
    page = (tmp_path / "out" / "tune.html").read_text()
    assert (page.count("<img"), "<script" in page, "&lt;script&gt;" in page) == (2 * 10 * 4, False, True)
