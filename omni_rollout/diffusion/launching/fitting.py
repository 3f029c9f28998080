"""Whether a replica fits its devices, where its encoders should stay, and which settings would make it fit."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from omni_rollout.api.config import ServerConfig
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.launching.footprint import Footprint
from omni_rollout.diffusion.loop.decoder import DECODE_COST
from omni_rollout.pipelines.family import Family

GIB = 2**30
USABLE = 0.9
"""The rest is for what is not counted: the CUDA context, kernels' workspaces, samples under way and an update."""
Placement = Literal["device", "host", "layers"]
PLACEMENTS: dict[Placement, str] = {
    "device": "the encoders stay on the device",
    "host": "the encoders stay on the host, and come in whole for new prompts",
    "layers": "the encoders stay on the host, and come in a layer at a time for new prompts",
}
OURS = "engine_kwargs.omni_rollout"


@dataclass(frozen=True)
class Layout:
    """One way to run a model."""

    footprint: Footprint
    tensor_ranks: int
    ulysses_degree: int
    pass_tokens: int
    """On each of the ranks that split a sequence."""
    exact_rows: int
    encoders: Placement = "device"

    def holdings(self, first_rank: bool = True, least: bool = False) -> dict[str, int]:
        """Bytes on a rank. With `least`, batches are as small as running out of memory would make them."""
        model, degree = self.footprint, self.ulysses_degree
        # Ranks cannot halve a pass together.
        tokens = 0 if least and self.tensor_ranks * degree == 1 else self.pass_tokens
        rows = [max(1, self.exact_rows) * each.row_tokens // degree for each in model.workloads]
        decoded = self.pass_tokens // DECODE_COST
        decodes = [
            each.decode.live if least else max(1, decoded // each.tokens) * each.decode.reserved
            for each in model.workloads
        ]
        return {
            "transformer": model.unsharded + model.sharded // self.tensor_ranks,
            "adapter": model.adapter,
            "VAE": model.decoders,
            "encoders": first_rank * (model.encoders_by_layer if self.encoders == "layers" else model.encoders),
            "a pass": max(tokens, 0, *rows) * model.for_each_token,
            "a decode": max(decodes, default=0),
        }

    def peak(self, first_rank: bool = True, least: bool = False) -> int:
        """Offloaded encoders, a pass and a decode take turns."""
        held = self.holdings(first_rank, least)
        in_turn = ["a pass", "a decode"]
        if self.encoders != "device":
            in_turn.append("encoders")
        return max(map(held.pop, in_turn)) + sum(held.values())

    def peaks(self) -> dict[Placement, int]:
        return {placement: replace(self, encoders=placement).peak() for placement in PLACEMENTS}

    def with_best_placement(self, memory: float) -> "Layout":
        return replace(self, encoders=best_placement(self.peaks(), memory))

    def on_host(self, sleeps: bool) -> int:
        """Bytes for all of a replica's ranks."""
        held, ranks = self.holdings(), self.tensor_ranks * self.ulysses_degree
        if sleeps:
            return ranks * (held["transformer"] + held["adapter"] + held["VAE"]) + self.footprint.encoders
        return 0 if self.encoders == "device" else self.footprint.encoders


def best_placement(peaks: Mapping[Placement, int], memory: float) -> Placement:
    """The fastest that leaves room to spare, or else the one that needs the least."""
    return next(
        (placement for placement in PLACEMENTS if peaks[placement] <= USABLE * memory),
        min(PLACEMENTS, key=peaks.__getitem__),
    )


def lay_out(family: Family, config: ServerConfig, pass_tokens: int, memory: float | None) -> Layout:
    split, options = config.parallelism, config.options
    sizes = split.tensor_ranks, split.ulysses_degree, pass_tokens // split.ulysses_degree, options.exact_batch or 0
    layout = Layout(Footprint.of(family, config), *sizes)
    if (placement := config.encoders) != "auto":
        return replace(layout, encoders=placement)
    return layout.with_best_placement(memory) if memory else layout


def check_fit(layout: Layout, family: Family, config: ServerConfig, memory: float) -> None:
    if (needed := layout.peak(least=True)) <= memory:
        return
    held = ", ".join(f"{name} {size / GIB:.1f}" for name, size in layout.holdings(least=True).items() if size)
    ways = [way for way, other in _other_layouts(layout, family, config, memory) if other.peak() <= USABLE * memory]
    advice = f"It would fit with {'; or with '.join(ways[:3])}" if ways else "No setting alone would make it fit"
    message = f"a rank needs at least {needed / GIB:.1f} GiB ({held}), and the device has {memory / GIB:.1f}"
    raise InputError(f"{message}. {advice}. To try anyway, raise {OURS}.device_memory", "memory")


def _other_layouts(layout: Layout, family: Family, config: ServerConfig, memory: float) -> Iterator[tuple[str, Layout]]:
    """From the smallest change."""
    changes = {"": layout}
    if layout.holdings()["a decode"] > layout.holdings()["a pass"] and not config.decodes_in_tiles:
        tiled = replace(config, rollout=config.rollout.model_copy(update={"vae_use_tiling": True}))
        changes["vae_use_tiling=true"] = replace(layout, footprint=Footprint.of(family, tiled))
    smaller = layout.pass_tokens // 4
    changes[f"{OURS}.max_batch_tokens={smaller * layout.ulysses_degree}"] = replace(layout, pass_tokens=smaller)
    for ranks in (x for x in (2, 4, 8) if x > layout.tensor_ranks * layout.ulysses_degree):
        devices = f"tensor_model_parallel_size={ranks}"
        if not layout.exact_rows:
            changes[devices] = replace(layout, tensor_ranks=ranks // layout.ulysses_degree)
        if family.sequence_split() is not None:
            changes[f"{devices} and ulysses_degree={ranks}"] = replace(layout, tensor_ranks=1, ulysses_degree=ranks)
    for way, other in changes.items():
        best = other.with_best_placement(memory)
        moved = config.encoders not in ("auto", best.encoders)
        yield " and ".join(filter(None, [way, moved and f"{OURS}.encoders={best.encoders}"])), best  # type: ignore[list-item]
