"""The operators of a forward pass that sum, and so may round differently from one another."""

import contextlib
import re

import torch
from torch.utils._pytree import tree_map_only

SUMS = re.compile(r"aten::(mm|addmm|bmm|baddbmm|convolution|_scaled_dot_product_\w+|native_\w+_norm|mean|sum)")


@contextlib.contextmanager
def recorded(operators):
    """By the profiler, since a dispatch mode would itself change which product `linear` chooses."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        yield
    for event in profile.events():
        if SUMS.fullmatch(event.name) and not _is_within_another(event):
            operators.append((event.name, event.input_shapes, event.structured_input_strides, event.input_dtypes))


def _is_within_another(event):
    parent = event.cpu_parent
    return parent is not None and bool(SUMS.fullmatch(parent.name) or _is_within_another(parent))


def watch_first_pass(module, monkeypatch):
    """Gives a list for its arguments, and one for its operators."""
    arguments, operators, forward = [], [], module.forward

    def watched(*args, **kwargs):
        if arguments:
            return forward(*args, **kwargs)
        arguments.extend([args, kwargs])
        with recorded(operators):
            return forward(*args, **kwargs)

    monkeypatch.setattr(module, "forward", watched)
    return arguments, operators


def of_a_trainer(module, arguments, with_gradients):
    # The engine's tensors are inference mode's, which autograd refuses.
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, arguments)
    operators = []
    with torch.set_grad_enabled(with_gradients), recorded(operators):
        module.train(with_gradients)(*args, **kwargs)
    module.eval()
    return operators
