"""The weights that a trainer may change, and the proof that it changed them."""

import abc
import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omni_rollout.base.errors import WeightSyncError, did_you_mean
from omni_rollout.weights.lora import Site, Term, is_linear, make_term, set_terms
from omni_rollout.weights.lora_config import LoraSettings

WRAPPERS = re.compile(
    r"base_model\.model\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.|base_layer\."
)
LORA_NAME = re.compile(r"(?P<layer>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")
SAME_WIDTH_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
LAYERS_NAMED = 8


class Policy(abc.ABC):
    """Names are the trainer's. A subclass knows how an engine's model lays them out."""

    def __init__(self, shapes: Mapping[str, torch.Size], untrusted: Iterable[str] = ()) -> None:
        self.shapes = shapes
        self.untrusted = set(untrusted)
        """Names that were never loaded, or were written by an update that failed."""
        self._never_loaded = set(untrusted)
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

    @property
    def device(self) -> torch.device:
        return next(iter(self.parameters())).device

    def stored(self, names: set[str]) -> Iterable[dict[str, Tensor]]:
        """These tensors as the checkpoint has them, in buckets. By default, none can be had."""
        return ()

    def split(self, layer: str) -> tuple[str, str]:
        """Which of the trainer's modules a layer is in, and its name there."""
        return "", layer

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
            _check_shape(sent, tensor, self.shapes[name])
            tensors[name] = tensor.to(self.device)
        _check_finite(tensors)
        self._base_fingerprint = None
        self._never_loaded -= tensors.keys()
        self.untrusted |= tensors.keys()
        self.write(tensors)
        return set(tensors)

    def set_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings | None) -> None:
        """Replace the whole adapter, or change nothing and raise."""
        adapter: dict[Any, list[Term]] = defaultdict(list)
        tensors = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        pairs = self._pair_up(tensors)
        for layer, pair in pairs.items():
            site = self._linear_site(layer)
            if site is None or settings is None:
                raise WeightSyncError(f"the model has no linear layer for {pair['A'][0]}")
            outputs, inputs = self.shapes[f"{layer}.weight"]
            _check_shape(*pair["A"], (settings.rank(layer), inputs))
            _check_shape(*pair["B"], (outputs, settings.rank(layer)))
            adapter[site.layer].append(make_term(site, pair["A"][1], pair["B"][1], settings.scale(layer)))
        if settings is not None:
            _check_finite(tensors)
            self._check_whole(pairs.keys(), settings)
            self._load_rest_of_base()
        if adapter.keys() != self._adapter.keys():
            # Graphs for the old set of layers would count against the limit on recompiling.
            torch.compiler.reset()
        for layer in self._adapter.keys() | adapter.keys():
            set_terms(layer, adapter.get(layer, []))
        self._adapter = dict(adapter)

    def move_adapter(self, device: torch.device) -> None:
        """An adapter arrives after the launch, and so lies outside the memory that sleep frees."""
        # Each list is its layer's own.
        for terms in self._adapter.values():
            terms[:] = [replace(term, down=term.down.to(device), up=term.up.to(device)) for term in terms]

    def fingerprint(self) -> str:
        if self._base_fingerprint is None:
            self._base_fingerprint = _digest(self.parameters())
        terms = [term for terms in self._adapter.values() for term in terms]
        adapter = _digest(matrix for term in terms for matrix in (term.down, term.up))
        scales = repr([term.scale for term in terms]).encode()
        return hashlib.blake2b(self._base_fingerprint + adapter + scales, digest_size=16).hexdigest()

    def _linear_site(self, layer: str) -> Site | None:
        site = self.locate(layer) if len(self.shapes.get(f"{layer}.weight", ())) == 2 else None
        return site if site is not None and is_linear(site.layer) else None

    def _check_whole(self, sent: Collection[str], settings: LoraSettings) -> None:
        """The trainer computes with every layer that its config targets, whichever of them its sync collects."""
        modules = {self.split(layer)[0] for layer in sent}
        matrices = (name for name, shape in self.shapes.items() if name.endswith(".weight") and len(shape) > 1)
        lacking = [
            layer
            for layer in (name.removesuffix(".weight") for name in matrices)
            if layer not in sent and self.split(layer)[0] in modules
            if settings.targets(self.split(layer)[1], self._linear_site(layer) is not None)
        ]
        if lacking:
            listed = ", ".join(lacking[:LAYERS_NAMED]) + (", ..." if len(lacking) > LAYERS_NAMED else "")
            raise WeightSyncError(
                f"the adapter lacks {len(lacking)} of the layers that its peft_config targets ({listed}), so rollouts "
                "would not be the trainer's. Send them too, or take them out of target_modules. With layered_summon "
                "or FSDP2, verl-omni sends only the layers in the transformer's blocks"
            )

    def _load_rest_of_base(self) -> None:
        """Under an adapter the base is frozen, so whatever a trainer has not sent of it is the checkpoint's."""
        for bucket in self.stored(set(self._never_loaded)):
            loaded = self.load(bucket)
            self.untrusted -= loaded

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


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise WeightSyncError(f"{name} has shape {tuple(tensor.shape)}, and the model needs {tuple(shape)}")


def _check_finite(tensors: Mapping[str, Tensor]) -> None:
    """With one wait for the device. A NaN or an infinity shows in a tensor's extremes, which take no memory."""
    tensors = {name: tensor for name, tensor in tensors.items() if tensor.numel()}
    if extremes := [extreme.float() for tensor in tensors.values() for extreme in tensor.aminmax()]:
        for name, finite in zip(tensors, torch.stack(extremes).view(-1, 2).isfinite().all(1).tolist(), strict=True):
            if not finite:
                raise WeightSyncError(f"{name} holds NaN or infinite values")


def _digest(tensors: Iterable[Tensor]) -> bytes:
    """Hash the row and column sums of each tensor's bits, which are taken where the tensor is."""
    sums = []
    for tensor in tensors:
        bits = torch.atleast_2d(tensor.detach()).flatten(1).view(SAME_WIDTH_INTEGERS[tensor.element_size()])
        sums += [bits.sum(0), bits.sum(1)]
    # An engine that offloads has parameters in more than one place.
    joined = torch.cat([part.to(sums[0].device) for part in sums]).numpy(force=True).tobytes() if sums else b""
    return hashlib.blake2b(joined).digest()
