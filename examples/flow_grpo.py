"""Flow-GRPO with a LoRA on the toy model: roll out, score, take the clipped step, sync, repeat.

    python examples/flow_grpo.py --out rollouts/flow-grpo

The reward is the share of the picture that has the prompt's colour, so the model learns to draw larger shapes.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

import ray
import torch
from diffusers import QwenImageTransformer2DModel
from diffusers.training_utils import cast_training_params
from matplotlib.figure import Figure
from peft import LoraConfig
from torch import Tensor

from omni_rollout import DiffusionOutput, RolloutServer, compute_log_probs, push_weights, start_local_ray
from omni_rollout.tiny.shapes import COLOURS, SHAPES, TOY_MODEL

SUBJECTS = list(itertools.product(COLOURS, SHAPES))
SIDE, STEPS, WINDOW = 64, 10, 3
SAMPLING = {"height": SIDE, "width": SIDE, "num_inference_steps": STEPS, "true_cfg_scale": 1.0}
TRAINING = {"noise_level": 0.7, "sde_window_size": WINDOW, "logprobs": True, "share_start": True}
PROMPTS_IN_A_STEP, GROUP, UPDATES_IN_A_STEP = 6, 8, 2
MICRO_BATCH = PROMPTS_IN_A_STEP * GROUP // UPDATES_IN_A_STEP
CLIP, LEARNING_RATE = 1e-2, 2e-3
EVALUATE_EVERY = 10


def roll_out(server: Any, subjects: list[tuple[str, str]], seed: int, **settings: Any) -> list[DiffusionOutput]:
    groups = []
    for index, (colour, shape) in enumerate(subjects):
        prompt = ray.get(server.tokenize.remote(f"a {colour} {shape}"))
        sampling = SAMPLING | settings | {"seed": seed + index * GROUP}
        groups.append(server.generate_group.remote(**prompt, sampling_params=sampling, request_id=str(index), n=GROUP))
    return [sample for group in ray.get(groups) for sample in group.samples()]


def score(samples: list[DiffusionOutput], subjects: list[tuple[str, str]]) -> Tensor:
    """A row of rewards for each group."""
    images = torch.stack([sample.diffusion_output for sample in samples]).unflatten(0, (-1, GROUP))
    colours = torch.tensor([COLOURS[colour] for colour, _ in subjects]).view(-1, 1, 3, 1, 1)
    return ((images - colours).norm(dim=2) < 0.3).float().mean(dim=(2, 3))


def train(server: Any, steps: int, seed: int, sync: bool, dtype: torch.dtype) -> dict[str, list]:
    torch.manual_seed(seed)
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    transformer = QwenImageTransformer2DModel.from_pretrained(TOY_MODEL / "transformer", dtype=dtype).to(device)
    transformer.add_adapter(LoraConfig(r=8, lora_alpha=8, target_modules=["to_q", "to_v", "to_out.0", "img_mlp.net.2"]))
    # In half precision, small steps would round away.
    cast_training_params(transformer, torch.float32)
    optimiser = torch.optim.Adam([weight for weight in transformer.parameters() if weight.requires_grad], LEARNING_RATE)
    chooser = random.Random(seed)
    history: dict[str, list] = {"held_out": [], "training": [], "first_ratio_error": []}

    for step in range(steps + 1):
        if step % EVALUATE_EVERY == 0 or step == steps:
            held_out = score(roll_out(server, SUBJECTS, seed=0, noise_level=0, trajectory=False), SUBJECTS).flatten()
            mean, error = held_out.mean().item(), held_out.std().item() / len(held_out) ** 0.5
            history["held_out"].append((step, mean, error))
            print(f"step {step:3}: held-out reward {mean:.3f} +- {error:.3f}", flush=True)
        if step == steps:
            break

        subjects = chooser.sample(SUBJECTS, PROMPTS_IN_A_STEP)
        seeds = {"seed": chooser.randrange(10**6, 2**62), "group_seed": chooser.getrandbits(62)}
        samples = roll_out(server, subjects, **seeds, **TRAINING)
        rewards = score(samples, subjects)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        history["training"].append(rewards.mean().item())

        for update in range(UPDATES_IN_A_STEP):
            batch = samples[update::UPDATES_IN_A_STEP]
            advantage = advantages.view(-1, 1)[update::UPDATES_IN_A_STEP].to(device)
            sampled = torch.stack([sample.log_probs for sample in batch]).to(device)
            log_probs = [compute_log_probs(TOY_MODEL, transformer, batch, index) for index in range(WINDOW)]
            ratio = (torch.stack(log_probs, dim=1) - sampled).exp()
            if update == 0:
                # The engine has the trainer's weights at this point, so the ratio must be 1.
                history["first_ratio_error"].append((ratio - 1).abs().max().item())
            optimiser.zero_grad()
            (-torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage).mean()).backward()
            optimiser.step()
        if sync:
            push_weights(server, transformer)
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
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)

    start_local_ray(log_to_driver=False)
    actor = ray.remote(RolloutServer).options(num_gpus=1 if ray.cluster_resources().get("GPU") else 0)
    # In bfloat16, only passes of the trainer's own shape give the trainer's own log-probs.
    exact = {"exact_batch": MICRO_BATCH} if arguments.dtype == "bfloat16" else {}
    config = {"dtype": arguments.dtype, "enforce_eager": True, "engine_kwargs": {"omni_rollout": exact}}
    server = actor.remote(config=config, model_config={"path": TOY_MODEL})
    ray.get(server.launch_server.remote())
    history = train(server, arguments.steps, arguments.seed, not arguments.no_sync, getattr(torch, arguments.dtype))
    ray.get(server.shutdown.remote())

    (arguments.out / "history.json").write_text(json.dumps(history))
    plot(history, arguments.out / "reward.png")
    print(f"The first ratio of each step was within {max(history['first_ratio_error'], default=0):.1e} of 1")
    print(f"Plot: {arguments.out / 'reward.png'}")


if __name__ == "__main__":
    main()
