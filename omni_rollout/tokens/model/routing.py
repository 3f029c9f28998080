"""The experts that transformers' model routes each token to, against those that a rollout reports."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

Routes = dict[int, list[tuple[Tensor, Tensor]]]
"""By the number of a layer, its router's logits and choices in each pass."""
ROUTER = re.compile(r".*layers\.(\d+)\.mlp\.gate")


@contextlib.contextmanager
def recording_routes(model: nn.Module) -> Iterator[Routes]:
    routes: Routes = defaultdict(list)
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if match := ROUTER.fullmatch(name):

                def record(_: Any, __: Any, result: Any, layer: int = int(match[1])) -> None:
                    if isinstance(result, tuple):
                        routes[layer].append((result[0], result[-1]))

                hooks.enter_context(module.register_forward_hook(record))
        yield routes


def routing_fault(reported: Tensor, routes: Routes, tolerance: float) -> str | None:
    """The order of a token's experts does not count, and nor does a tie within the tolerance."""
    for layer, passes in sorted(routes.items()):
        logits, chosen = (torch.cat(parts).cpu() for parts in zip(*passes, strict=True))
        if len(reported) != len(chosen):
            return f"routing: it covers {len(reported)} tokens, and the model read {len(chosen)}"
        ours, theirs = (logits.gather(1, experts.long()).sort().values for experts in (reported[:, layer], chosen))
        if differing := ((ours - theirs).abs() > tolerance).any(dim=1).nonzero().flatten().tolist():
            return f"routing: in layer {layer}, {len(differing)} token(s) went to other experts, from {differing[0]} on"
    return None
