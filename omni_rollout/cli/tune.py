"""`omni-rollout tune`."""

import functools
import itertools
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

from omni_rollout.base.errors import InputError
from omni_rollout.cli.options import Config, Lora, Model, Overrides, Verbose
from omni_rollout.cli.prompt_options import FILE_HELP, with_prompt_flags
from omni_rollout.cli.quiet import quiet_libraries
from omni_rollout.cli.tables import print_table
from omni_rollout.files.prompts import PromptOptions, read_prompts


@with_prompt_flags
def tune(
    prompts: Annotated[Path, typer.Option(help=FILE_HELP)],
    reward: Annotated[str, typer.Option(help="module:function or file.py:function, with verl-omni's signature.")],
    overrides: Overrides = None,
    model: Model = None,
    config: Config = None,
    lora: Lora = None,
    out: Annotated[Path, typer.Option(help="For the samples and the page. What it holds is reused.")] = Path("tune"),
    n: Annotated[int | None, typer.Option("-n", min=2, help="Samples of each prompt: the config's, or 4.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Take only this many prompts from the start.")] = 16,
    reward_address: Annotated[str | None, typer.Option(help="The reward server's host:port, or its URL.")] = None,
    reward_model: Annotated[str | None, typer.Option(help="The model that it serves.")] = None,
    reward_arg: Annotated[list[str] | None, typer.Option(help="Another argument of the reward, as key=value.")] = None,
    min_correlation: Annotated[float, typer.Option(min=-1, max=1, help="The least that a saving must keep.")] = 0.9,
    negative_prompt: Annotated[str, typer.Option(help="For guidance, where the file has none.")] = " ",
    verbose: Verbose = False,
    *,
    options: PromptOptions,
) -> None:
    """Sample the same seeds in full and under each saving, and find the fastest that keeps your reward's order."""
    from omni_rollout.files.recipes import load_recipe

    recipe = load_recipe(config, [*([f"n={n}"] if n else []), *(overrides or ())], model, lora)
    rows = list(itertools.islice(read_prompts(prompts, options), limit))
    quiet_libraries(verbose)

    from omni_rollout.cli.run_plan import RunPlan
    from omni_rollout.tuning.advice import LEGEND, advice
    from omni_rollout.tuning.comparison import fastest_above
    from omni_rollout.tuning.reward import Reward, RewardOptions
    from omni_rollout.tuning.sampling import Study
    from omni_rollout.tuning.scoring import compare, score, write_comparison
    from omni_rollout.tuning.trial import try_reward

    reward_options = RewardOptions(reward, reward_address, reward_model, dict(map(_argument, reward_arg or ())))
    scorer, plan = Reward.load(reward_options), RunPlan.make(recipe, rows.copy, negative_prompt)
    if plan.reads_chats:
        raise InputError("is for an autoregressive policy, and the savings are for diffusion models", "config")
    if plan.n < 2:
        raise InputError("must be 2 or more, for a group to have an order", "n")
    seed, trial = plan.sampling["seed"], functools.partial(try_reward, reward_options)
    study = Study(
        plan.config, plan.model_config, rows, plan.n, seed, negative_prompt, plan.description, out, try_first=trial
    )
    savings = study.sample(lambda line: print(line, file=sys.stderr, flush=True))
    # Only now, since a device may not hold the engine's model and the reward's at once.
    rewards = score(study, savings, scorer)
    comparisons = compare({saving.name: study.seconds(saving) for saving in savings}, savings, rewards)
    chosen = fastest_above(comparisons, min_correlation)
    print_table([each.cells for each in comparisons])
    legend, verdict = f"{len(rows)} groups of {plan.n}. {LEGEND}", advice(comparisons[0], chosen, min_correlation)
    print(legend)
    print(f"Pictures: {write_comparison(study, comparisons, rewards, chosen, [legend, *verdict]).absolute()}\n")
    print(*verdict, sep="\n")
    print(" \\\n".join(f"  {override}" for override in chosen.saving.overrides))


def _argument(given: str) -> tuple[str, Any]:
    name, equals, text = given.partition("=")
    if not equals or not name.isidentifier():
        raise InputError(f"must be key=value, not {given!r}", "--reward-arg")
    try:
        return name, yaml.safe_load(text)
    except yaml.YAMLError:
        return name, text
