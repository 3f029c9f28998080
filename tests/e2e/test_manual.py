"""The guide's code, as it is printed."""

import os
import re
import shlex
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer

from omni_rollout.cli.main import app
from omni_rollout.files.recipes import load_recipe
from omni_rollout.tiny.shapes import TOY_MODEL

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/guide" / page).read_text(), re.S)


def rewards_and_errors(printed):
    steps = re.findall(r"reward (\S+), ratio off by (\S+)", printed)
    return ([float(value) for value in column] for column in zip(*steps, strict=True))


def in_a_shell(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-e", "-c", script], env=os.environ | {"PATH": path}, check=True)


def test_the_trainer_of_thirty_lines_learns_and_goes_on_in_bfloat16(ray_cluster, capsys, tmp_path, monkeypatch):
    program, saving, in_bfloat16 = blocks("own-trainer.md", "python")
    assert len(program.splitlines()) <= 30
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(program + saving, {})
    rewards, errors = rewards_and_errors(capsys.readouterr().out)
    assert max(errors) < 1e-5
    assert statistics.mean(rewards[-3:]) > 1.2 * statistics.mean(rewards[:3])
    exec(in_bfloat16, {})
    later_rewards, errors = rewards_and_errors(capsys.readouterr().out)
    assert max(errors) <= 1e-6
    assert statistics.mean(later_rewards) > 1.1 * statistics.mean(rewards[:3])


@pytest.mark.slow
def test_the_first_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    in_a_shell(blocks("first-run.md", "sh")[1])
    exec(blocks("first-run.md", "python")[0], {})
    assert "torch.Size([3, 64, 64])" in capsys.readouterr().out


@pytest.mark.slow
def test_the_savings_are_measured_on_a_reward(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    in_a_shell(blocks("exact-and-fast.md", "sh")[1].replace("omni_rollout/tiny/toy", str(TOY_MODEL)))
    assert re.search(r"\| guide_tail=false +\| [\d.]+ +\| [\d.]+ ± ", capfd.readouterr().out)
    assert "<img" in (tmp_path / "tune/tune.html").read_text()


def test_every_command_in_the_manual_parses(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checkpoints").mkdir()
    commands, found = typer.main.get_command(app).commands, []
    for block in (block for page in PAGES for block in blocks(page, "sh")):
        found += re.findall(r"(?m)^omni-rollout (.*)", block.replace("\\\n", " "))
    assert len(found) > 15
    for name, *arguments in (shlex.split(line, comments=True) for line in found):
        given = commands[name].make_context(name, arguments).params
        if given.get("config") and not given["config"].endswith(".yaml"):
            assert load_recipe(given["config"], given["overrides"] or ())["rollout"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
