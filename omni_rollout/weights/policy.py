"""The weights that a trainer may change, and the proof that it changed them."""

import abc
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from omni_rollout.errors import WeightSyncError, did_you_mean
from omni_rollout.weights.lora import Site, Term, is_linear, make_term, set_terms
from omni_rollout.weights.lora_config import LoraSettings

WRAPPERS = re.compile(
    r"base_model\.model\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.|base_layer\."
)
LORA_NAME = re.compile(r"(?P<layer>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")
SAME_WIDTH_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Policy(abc.ABC):
    """Names are the trainer's. A subclass knows how an engine's model lays them out."""

    def __init__(self, shapes: Mapping[str, torch.Size], untrusted: Iterable[str] = ()) -> None:
        self.shapes = shapes
        self.untrusted = set(untrusted)
        """Names that were never loaded, or were written by an update that failed."""
        self._adapter: dict[Any, list[Term]] = {}
        self._base_fingerprint: bytes | None = None

    @abc.abstractmethod
    def write(self, tensors: Mapping[str, Tensor]) -> None:
        """Copy known, well-shaped tensors into the model. Raise, naming it, if one did not go in."""

    @abc.abstractmethod
    def locate(self, layer: str) -> Site | None:
        """The engine's layer for one of the trainer's."""

    @abc.abstractmethod
    def parameters(self) -> Iterable[Tensor]: ...

    def canonical(self, name: str) -> str:
        """A name as it is in `shapes`."""
        return WRAPPERS.sub("", name)

    def load(self, bucket: Mapping[str, Tensor]) -> set[str]:
        """Write one bucket of a full update. Its names stay untrusted until the caller has seen the update end."""
        tensors = {}
        for sent, tensor in bucket.items():
            name = self.canonical(sent)
            if name not in self.shapes:
                hint = ": an adapter needs peft_config and base_sync_done" if LORA_NAME.fullmatch(name) else None
                raise WeightSyncError(f"the model has no tensor {sent}{hint or did_you_mean(name, self.shapes)}")
            _check(sent, tensor, self.shapes[name])
            tensors[name] = tensor
        self._base_fingerprint = None
        self.untrusted |= tensors.keys()
        self.write(tensors)
        return set(tensors)

    def set_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings | None) -> None:
        """Replace the whole adapter, or change nothing and raise."""
        adapter: dict[Any, list[Term]] = defaultdict(list)
        for layer, pair in self._pair_up(tensors).items():
            site = self.locate(layer) if len(self.shapes.get(f"{layer}.weight", ())) == 2 else None
            if site is None or settings is None or not is_linear(site.layer):
                raise WeightSyncError(f"the model has no linear layer for {pair['A'][0]}")
            outputs, inputs = self.shapes[f"{layer}.weight"]
            _check(*pair["A"], (settings.rank(layer), inputs))
            _check(*pair["B"], (outputs, settings.rank(layer)))
            adapter[site.layer].append(make_term(site, pair["A"][1], pair["B"][1], settings.scale(layer)))
        if adapter.keys() != self._adapter.keys():
            # Compiled blocks do not notice a new hook.
            torch.compiler.reset()
        for layer in self._adapter.keys() | adapter.keys():
            set_terms(layer, adapter.get(layer, []))
        self._adapter = dict(adapter)

    def fingerprint(self) -> str:
        if self._base_fingerprint is None:
            self._base_fingerprint = _digest(self.parameters())
        terms = [term for terms in self._adapter.values() for term in terms]
        adapter = _digest(matrix for term in terms for matrix in (term.down, term.up))
        scales = repr([term.scale for term in terms]).encode()
        return hashlib.blake2b(self._base_fingerprint + adapter + scales, digest_size=16).hexdigest()

    def _pair_up(self, tensors: Mapping[str, Tensor]) -> dict[str, dict[str, tuple[str, Tensor]]]:
        pairs: dict[str, dict[str, tuple[str, Tensor]]] = defaultdict(dict)
        for sent, tensor in tensors.items():
            match = LORA_NAME.fullmatch(sent)
            if match is None:
                raise WeightSyncError(f"{sent} is not a lora_A or lora_B weight, and the update is a LoRA")
            pair = pairs[self.canonical(f"{match['layer']}.weight").removesuffix(".weight")]
            if match["side"] in pair:
                raise WeightSyncError(f"{sent} and {pair[match['side']][0]} are for the same layer")
            pair[match["side"]] = sent, tensor
        for pair in pairs.values():
            if len(pair) == 1:
                raise WeightSyncError(f"{next(iter(pair.values()))[0]} came without its other half")
        return dict(sorted(pairs.items()))


def _check(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise WeightSyncError(f"{name} has shape {tuple(tensor.shape)}, and the model needs {tuple(shape)}")
    if not tensor.isfinite().all():
        raise WeightSyncError(f"{name} holds NaN or infinite values")


def _digest(tensors: Iterable[Tensor]) -> bytes:
    """Hash the row and column sums of each tensor's bits, which are taken where the tensor is."""
    digest = hashlib.blake2b()
    for tensor in tensors:
        bits = torch.atleast_2d(tensor.detach()).flatten(1).view(SAME_WIDTH_INTEGERS[tensor.element_size()])
        digest.update(torch.cat([bits.sum(0), bits.sum(1)]).numpy(force=True).tobytes())
    return digest.digest()
