"""The flushes of verl's delta sync, under the names that verl-omni sends them by."""

import json

import torch
from verl.checkpoint_engine.delta_sync.encode import DeltaParam, checksum


def flush(number, entries):
    """`entries` has a name, a shape, positions and values for each tensor. Whole tensors have no positions."""
    params, sent_positions, sent_values = [], torch.empty(0, dtype=torch.uint8), entries[0][3][:0]
    for name, shape, positions, values in entries:
        starts = len(sent_positions), len(sent_values)
        if positions is not None:
            sent_positions = torch.cat([sent_positions, positions.int().contiguous().view(torch.uint8)])
        sent_values = torch.cat([sent_values, values])
        spans = starts[0], len(sent_positions), 4, starts[1], len(sent_values)
        params.append(vars(DeltaParam(name, str(values.dtype).removeprefix("torch."), list(shape), *spans)))
    is_dense = entries[0][2] is None
    spec = {"encoding": "dense" if is_dense else "indices", "params": params}
    text = json.dumps(spec | {"checksum": checksum(sent_positions, sent_values)})
    parts = {"__delta_spec__": torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
    parts |= {} if is_dense else {"__positions__": sent_positions}
    return {f"{name}#{number}": tensor for name, tensor in (parts | {"__values__": sent_values}).items()}


def flushes(new, old=None, size=3):
    """All of `new`, or where it differs from `old`, with so many tensors in each flush."""
    entries = []
    for name, tensor in new.items():
        if old is None:
            entries.append((name, tensor.shape, None, tensor.flatten()))
        elif len(positions := (tensor != old[name]).flatten().nonzero()[:, 0]):
            entries.append((name, tensor.shape, positions, tensor.flatten()[positions]))
    each = (flush(start, entries[start : start + size]) for start in range(0, len(entries), size))
    return {name: tensor for parts in each for name, tensor in parts.items()}


def nudged(weights, seed, share=0.2):
    draw = torch.Generator().manual_seed(seed)
    return {name: x + 0.05 * (torch.rand(x.shape, generator=draw) < share).to(x) for name, x in weights.items()}
