"""Flow-GRPO with a LoRA on the toy model: roll out, score, take the clipped step, sync, repeat.

    python examples/flow_grpo.py --out rollouts/flow-grpo

The reward is the share of the picture that has the prompt's colour, so the model learns to draw larger shapes.
"""

import argparse
import itertools
import json
import random
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import QwenImageTransformer2DModel
from diffusers.training_utils import cast_training_params
from matplotlib.figure import Figure
from peft import LoraConfig
from torch import Tensor

from omni_rollout import DiffusionOutput, RolloutPool, compute_log_probs
from omni_rollout.tiny.shapes import COLOURS, SHAPES, TOY_MODEL, colour_share

SUBJECTS = list(itertools.product(COLOURS, SHAPES))
SIDE, STEPS, WINDOW = 64, 10, 3
SAMPLING = {"height": SIDE, "width": SIDE, "num_inference_steps": STEPS}
TRAINING = {"noise_level": 0.7, "sde_window_size": WINDOW, "logprobs": True, "share_start": True}
PROMPTS_IN_A_STEP, GROUP, UPDATES_IN_A_STEP = 6, 8, 2
CLIP, LEARNING_RATE = 1e-2, 2e-3
EVALUATE_EVERY = 10
PREVIEW = {"tail_steps": 1, "guide_tail": False}


def reward(colour: str, samples: list[DiffusionOutput]) -> Tensor:
    return torch.tensor([colour_share(sample.diffusion_output, colour) for sample in samples])


def roll_out(
    pool: RolloutPool, subjects: list[tuple[str, str]], settings: dict[str, Any], select: bool = False
) -> tuple[list[DiffusionOutput], Tensor]:
    """The samples, and a row of rewards for each group."""
    requests = [
        pool.tokenize(f"a {colour} {shape}", " ")
        | {"sampling_params": settings | {"seed": settings["seed"] + index * GROUP}, "n": GROUP}
        for index, (colour, shape) in enumerate(subjects)
    ]
    if select:
        groups = pool.generate_selected(requests, lambda i, previews: reward(subjects[i][0], previews), preview=PREVIEW)
    else:
        groups = pool.generate_groups(requests)
    rewards = [reward(colour, group) for (colour, _), group in zip(subjects, groups, strict=True)]
    return list(itertools.chain(*groups)), torch.stack(rewards)


def train(pool: RolloutPool, options: argparse.Namespace) -> dict[str, list]:
    torch.manual_seed(options.seed)
    device, dtype = torch.accelerator.current_accelerator(check_available=True) or "cpu", getattr(torch, options.dtype)
    transformer = QwenImageTransformer2DModel.from_pretrained(TOY_MODEL / "transformer", dtype=dtype).to(device)
    transformer.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=["to_q", "to_v", "to_out.0", "img_mlp.net.2"]))
    # In half precision, small steps would round away.
    cast_training_params(transformer, torch.float32)
    optimiser = torch.optim.Adam([weight for weight in transformer.parameters() if weight.requires_grad], LEARNING_RATE)
    chooser, sampling, seconds = random.Random(options.seed), SAMPLING | {"true_cfg_scale": options.guidance}, 0.0
    history: dict[str, list] = {"held_out": [], "seconds": [], "training": [], "first_ratio_error": []}

    for step in range(options.steps + 1):
        if step % EVALUATE_EVERY == 0 or step == options.steps:
            held_out = roll_out(pool, SUBJECTS, sampling | {"seed": 0, "noise_level": 0})[1].flatten()
            mean, error = held_out.mean().item(), held_out.std().item() / len(held_out) ** 0.5
            history["held_out"].append((step, mean, error))
            history["seconds"].append(seconds)
            print(f"step {step:3}, {seconds:3.0f} s of training: held-out reward {mean:.3f} +- {error:.3f}", flush=True)
        if step == options.steps:
            break

        began, subjects = time.perf_counter(), chooser.sample(SUBJECTS, PROMPTS_IN_A_STEP)
        seeds = {"seed": chooser.randrange(10**6, 2**62), "group_seed": chooser.getrandbits(62)}
        samples, rewards = roll_out(pool, subjects, sampling | TRAINING | seeds | options.sampling, options.select)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        history["training"].append(rewards.mean().item())

        for update, advantage in enumerate(advantages.to(device).view(UPDATES_IN_A_STEP, -1, 1)):
            batch = samples[update * len(advantage) : (update + 1) * len(advantage)]
            log_probs = torch.stack([compute_log_probs(TOY_MODEL, transformer, batch, i) for i in range(WINDOW)], dim=1)
            ratio = (log_probs - torch.stack([sample.log_probs for sample in batch]).to(device)).exp()
            if update == 0:
                # The engine has the trainer's weights at this point, so the ratio must be 1.
                history["first_ratio_error"].append((ratio - 1).abs().max().item())
            optimiser.zero_grad()
            (-torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()).backward()
            optimiser.step()
        if not options.no_sync:
            pool.update_weights(transformer)
        seconds += time.perf_counter() - began
    return history


def plot(history: dict[str, list], path: Path) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(history["training"], color="0.7", label="training samples")
    axes.errorbar(*zip(*history["held_out"], strict=True), marker="o", label="held-out seeds")
    axes.set(xlabel="step", ylabel="reward")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("rollouts/flow-grpo"))
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-sync", action="store_true", help="keep the new weights from the engine, as a control")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--guidance", type=float, default=1.0)
    parser.add_argument("--sampling", type=json.loads, default={}, help="settings for training's samples, as JSON")
    parser.add_argument("--select", action="store_true", help="preview each group, and finish its best and its worst")
    parser.add_argument("--fast-steps", choices=["merged", "fp8"], help="for the steps outside the window")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    # In bfloat16, only passes of the trainer's own shape give the trainer's own log-probs.
    micro_batch = PROMPTS_IN_A_STEP * (2 if arguments.select else GROUP) // UPDATES_IN_A_STEP
    exact = {"exact_batch": micro_batch} if arguments.dtype == "bfloat16" else {}
    own = {"omni_rollout": exact | {"fast_steps": arguments.fast_steps}}
    config = {"dtype": arguments.dtype, "enforce_eager": True, "engine_kwargs": own}
    with RolloutPool(config, {"path": TOY_MODEL}, replicas=1) as pool:
        history = train(pool, arguments)

    (arguments.out / "history.json").write_text(json.dumps(history))
    plot(history, arguments.out / "reward.png")
    print(f"The first ratio of each step was within {max(history['first_ratio_error'], default=0):.1e} of 1")
    print(f"Plot: {arguments.out / 'reward.png'}")


if __name__ == "__main__":
    main()
