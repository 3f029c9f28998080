"""The toy model that ships with the package, and what it knows how to draw."""

from pathlib import Path

TOY_MODEL = Path(__file__).parent / "toy"
SHAPES = ("circle", "square", "triangle")
COLOURS = {
    "red": (0.9, 0.15, 0.15),
    "green": (0.15, 0.8, 0.2),
    "blue": (0.2, 0.35, 0.95),
    "yellow": (0.95, 0.85, 0.15),
}
