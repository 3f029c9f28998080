"""Train the toy model that ships with the package: Qwen-Image's architecture, drawing coloured shapes at 64x64.

    python examples/train_toy.py --out omni_rollout/tiny/toy

The data is drawn here. The text encoder stays random; the VAE and then the transformer are trained.
"""

import argparse
import copy
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_rollout.pipelines.speedups.single_frame import FrameConv, flatten_convolutions
from omni_rollout.tiny.qwen import qwen_image
from omni_rollout.tiny.shapes import COLOURS, SHAPES
from omni_rollout.tiny.size import Size

SIDE = 64
SUBJECTS = list(itertools.product(COLOURS, SHAPES))
PROMPTS = [f"a {colour} {shape}" for colour, shape in SUBJECTS]


def draw(subjects: Tensor) -> Tensor:
    """One picture in [-1, 1] for each index into SUBJECTS, at a random place and size on a dark ground."""
    count = len(subjects)
    radius = 11 + 13 * torch.rand(count, 1, 1)
    centre_x, centre_y = radius + (SIDE - 2 * radius) * torch.rand(2, count, 1, 1)
    pixels = torch.arange(SIDE) + 0.5
    x, y = pixels.view(1, 1, -1) - centre_x, pixels.view(1, -1, 1) - centre_y
    distance = {
        "circle": x.hypot(y) - radius,
        "square": x.abs().maximum(y.abs()) - 0.85 * radius,
        "triangle": ((2 * x.abs() - y - radius) / 5**0.5).maximum(y - radius),
    }
    chosen = [SUBJECTS[index] for index in subjects]
    cover = torch.stack([(0.5 - distance[shape][row]).clamp(0, 1) for row, (_, shape) in enumerate(chosen)])
    paint = torch.tensor([COLOURS[colour] for colour, _ in chosen]).view(count, 3, 1, 1)
    return torch.lerp(torch.tensor(0.1), paint, cover.unsqueeze(1)) * 2 - 1


def fit(model: nn.Module, loss_of_a_batch: Callable[[], Tensor], steps: int, rate: float) -> None:
    optimiser = torch.optim.AdamW(model.parameters(), rate, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, steps, pct_start=0.05, cycle_momentum=False)
    for step in range(steps):
        loss = loss_of_a_batch()
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"{type(model).__name__} step {step}: loss {loss.item():.4f}")


def encode(vae: Any, pictures: Tensor) -> Tensor:
    return vae.quant_conv(vae.encoder(pictures.unsqueeze(2)))[:, : vae.z_dim]


def train_vae(vae: Any, steps: int) -> Any:
    """Train a 2-D copy, write it into the last time slice of `vae`'s kernels, and return the copy."""
    flat = copy.deepcopy(vae)
    flatten_convolutions(flat)

    def loss() -> Tensor:
        pictures = draw(torch.randint(len(SUBJECTS), (12,)))
        latents = encode(flat, pictures)
        # The noise makes the decoder forgive a sampler's small errors.
        noisy = latents + 0.2 * latents.std() * torch.randn_like(latents)
        decoded = flat.decoder(flat.post_quant_conv(noisy)).squeeze(2)
        return F.mse_loss(decoded, pictures) + 0.2 * F.l1_loss(decoded, pictures)

    fit(flat, loss, steps, rate=4e-3)
    weights = flat.state_dict()
    for name, module in flat.named_modules():
        if isinstance(module, FrameConv):
            kernel = torch.zeros_like(vae.get_submodule(name).weight)
            kernel[:, :, -1] = module.weight.detach()
            weights[f"{name}.weight"] = kernel
    vae.load_state_dict(weights)
    return flat


def train_transformer(pipeline: Any, flat_vae: Any, steps: int) -> None:
    with torch.no_grad():
        subjects = torch.randint(len(SUBJECTS), (12_000,))
        latents = torch.cat([encode(flat_vae, draw(chunk)) for chunk in subjects.split(50)])
        mean, std = latents.mean((0, 2, 3, 4), keepdim=True), latents.std((0, 2, 3, 4), keepdim=True)
        pipeline.vae.register_to_config(latents_mean=mean.flatten().tolist(), latents_std=std.flatten().tolist())
        latents = pipeline._pack_latents(((latents - mean) / std).contiguous(), len(latents), 16, SIDE // 8, SIDE // 8)
        embeds, masks = pipeline.encode_prompt([*PROMPTS, " "])

    def loss() -> Tensor:
        rows = torch.randint(len(latents), (32,))
        # One row in ten gets the blank prompt, which guidance needs.
        prompts = subjects[rows].masked_fill(torch.rand(len(rows)) < 0.1, len(PROMPTS))
        clean, noise = latents[rows], torch.randn_like(latents[rows])
        sigma = (0.6 + 1.3 * torch.randn(len(rows))).sigmoid()
        velocity = pipeline.transformer(
            hidden_states=torch.lerp(clean, noise, sigma.view(-1, 1, 1)),
            timestep=sigma,
            encoder_hidden_states=embeds[prompts],
            encoder_hidden_states_mask=masks[prompts],
            img_shapes=[[(1, SIDE // 16, SIDE // 16)]] * len(rows),
        ).sample
        return F.mse_loss(velocity, noise - clean)

    fit(pipeline.transformer, loss, steps, rate=1.5e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--vae-steps", type=int, default=1500)
    parser.add_argument("--transformer-steps", type=int, default=6000)
    args = parser.parse_args()
    torch.manual_seed(0)
    pipeline = qwen_image(Size(layers=3, heads=4, head_width=32, vae_width=8), words=PROMPTS)
    flat_vae = train_vae(pipeline.vae, args.vae_steps)
    train_transformer(pipeline, flat_vae, args.transformer_steps)
    pipeline.to(torch.float16).save_pretrained(args.out)


if __name__ == "__main__":
    main()
