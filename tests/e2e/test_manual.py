"""The manual's first program, as it is printed."""

import re
import statistics
from pathlib import Path

import torch


def test_the_trainer_of_thirty_lines_learns(ray_cluster, capsys):
    [program] = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/guide/own-trainer.md").read_text(), re.S
    )
    assert len(program.splitlines()) <= 30
    torch.manual_seed(0)
    exec(program, {})
    steps = re.findall(r"reward (\S+), ratio off by (\S+)", capsys.readouterr().out)
    rewards, errors = ([float(value) for value in column] for column in zip(*steps, strict=True))
    print(rewards, errors)
    assert max(errors) < 1e-5
    assert statistics.mean(rewards[-3:]) > 1.2 * statistics.mean(rewards[:3])
