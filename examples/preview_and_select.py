"""Preview many seeds of each prompt, score them with SigLIP, and sample only the best and the worst in full.

    python examples/preview_and_select.py

It downloads google/siglip-base-patch16-224 (0.8 GB).
"""

import argparse
from pathlib import Path

import torch
from torchvision.utils import save_image
from transformers import AutoModel, AutoProcessor

from omni_rollout import DiffusionOutput, RolloutPool
from omni_rollout.tiny.shapes import TOY_MODEL

SCORER = "google/siglip-base-patch16-224"
PROMPTS = ["a red circle", "a green square", "a blue triangle", "a yellow circle"]
SETTINGS = {"height": 64, "width": 64, "num_inference_steps": 20, "true_cfg_scale": 1.0, "seed": 0}
TRAINING = {"noise_level": 0.3, "sde_window_size": 2, "logprobs": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--previews", type=int, default=16, help="seeds of each prompt")
    parser.add_argument("--out", type=Path, default=Path("rollouts/selected.png"))
    arguments = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    siglip, processor = AutoModel.from_pretrained(SCORER).to(device), AutoProcessor.from_pretrained(SCORER)

    @torch.no_grad()
    def score(index: int, samples: list[DiffusionOutput]) -> list[float]:
        images = [sample.diffusion_output for sample in samples]
        inputs = processor(text=[PROMPTS[index]], images=images, padding="max_length", return_tensors="pt")
        return siglip(**inputs.to(device)).logits_per_text[0].tolist()

    with RolloutPool({"dtype": "float32"}, {"path": TOY_MODEL}, replicas=1) as pool:
        requests = [
            pool.tokenize(text)
            | {"sampling_params": SETTINGS | TRAINING | {"seed": index * arguments.previews}, "n": arguments.previews}
            for index, text in enumerate(PROMPTS)
        ]
        groups = pool.generate_selected(requests, score)

    for index, (best, worst) in enumerate(groups):
        before = ", ".join(f"{sample.extra_fields['preview_score']:.1f}" for sample in (best, worst))
        after = ", ".join(f"{value:.1f}" for value in score(index, [best, worst]))
        print(f"{PROMPTS[index]}: the best and the worst scored {before} as previews, and {after} in full")
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    save_image(
        [sample.diffusion_output / 255 for pair in zip(*groups, strict=True) for sample in pair],
        arguments.out,
        nrow=len(PROMPTS),
    )
    print(f"The best above the worst: {arguments.out}")


if __name__ == "__main__":
    main()
