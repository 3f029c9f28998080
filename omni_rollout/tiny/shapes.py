"""The toy model that ships with the package, and what it knows how to draw."""

from pathlib import Path
from typing import Any

TOY_MODEL = Path(__file__).parent / "toy"
SHAPES = ("circle", "square", "triangle")
COLOURS = {
    "red": (0.9, 0.15, 0.15),
    "green": (0.15, 0.8, 0.2),
    "blue": (0.2, 0.35, 0.95),
    "yellow": (0.95, 0.85, 0.15),
}


def colour_share(solution_image: Any, ground_truth: str, **_: Any) -> float:
    """The example trainer's reward, with verl-omni's signature: how much of a picture has the prompt's colour."""
    pixels = solution_image / 255
    [colour] = [values for name, values in COLOURS.items() if name in ground_truth.split()]
    return ((pixels - pixels.new_tensor(colour).view(3, 1, 1)).norm(dim=0) < 0.3).float().mean().item()
