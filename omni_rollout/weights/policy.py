"""The weights that a trainer may change, and the proof that it changed them."""

import abc
import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from omni_rollout.base.errors import WeightSyncError, did_you_mean
from omni_rollout.weights.adapter import LoraLayer, check_fit, read_adapter
from omni_rollout.weights.checksums import cast_checksums, checked_checksums, checksum, checksums_of_terms, to_host
from omni_rollout.weights.lora import Site, Term, is_linear, make_term, set_terms
from omni_rollout.weights.lora_config import LORA_NAME, LoraSettings
from omni_rollout.weights.manifest import HeldWeights

WRAPPERS = re.compile(
    r"^(module\.)+|base_model\.model\.|_fsdp_wrapped_module\.|_checkpoint_wrapped_module\.|_orig_mod\.|base_layer\."
    r"|modules_to_save\.[^.]+\."
)


class Policy(abc.ABC):
    """Names are the trainer's. A subclass knows how an engine's model lays them out."""

    architecture = ""
    components: Sequence[str] = ()
    keeps_adapter_dtype = False
    """Otherwise an adapter is cast to the base's dtype, in which it is faster."""

    def __init__(self, layout: Mapping[str, Tensor], dtype: torch.dtype, untrusted: Iterable[str] = ()) -> None:
        """`layout` is the trainer's state dict, on the meta device."""
        self.layout, self.dtype = layout, dtype
        self.untrusted = set(untrusted)
        """Names that were never loaded, or were written by an update that failed."""
        self.changes = 0
        """It grows before anything is written, so a failed update that leaves it alone has done no harm."""
        self._never_loaded = set(untrusted)
        self._checksums: dict[str, int] = {}
        self._checkpoints_checksums: dict[str, int] = {}
        self._replaced: dict[str, bool] = {}
        """The tensors that the adapter has its own values for, and whether the checkpoint's were there before."""
        self._adapter: list[tuple[str, Any, Term]] = []
        self._term_checksums: list[tuple] = []
        self._base_fingerprint: list[int] | None = None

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
        """A name as it is in `layout`."""
        return WRAPPERS.sub("", name)

    def pieces(self, name: str) -> Iterable[str]:
        """A tensor that may also be sent in pieces is accounted for by their names."""
        return (name,)

    def whole(self, name: str) -> str:
        """The tensor of the trainer's module that this one is, or is a piece of."""
        return name

    def layer_weights(self) -> Iterable[str]:
        """Those of the layers that an adapter must have if its config targets them."""
        return (name for name, like in self.layout.items() if name.endswith(".weight") and like.ndim > 1)

    def linear_site(self, layer: str) -> Site | None:
        like = self.layout.get(f"{layer}.weight")
        site = self.locate(layer) if like is not None and like.ndim == 2 else None
        return site if site is not None and is_linear(site.layer) else None

    def is_checkpoints(self, name: str) -> bool:
        return self._checksums.get(name) == self._checkpoints_checksums.get(name)

    def describe(self) -> HeldWeights:
        return HeldWeights(
            architecture=self.architecture,
            dtype=str(self.dtype).removeprefix("torch."),
            device_type=self.device.type,
            components=list(self.components),
            checksums={**self._checksums, **dict.fromkeys(map(self.whole, (*self.untrusted, *self._replaced)))},
        )

    def check_base(self, tensors: Mapping[str, Tensor]) -> dict[str, str]:
        """The canonical name of each. It reads no values."""
        names = {sent: self.canonical(sent) for sent in tensors}
        for sent, name in names.items():
            if name not in self.layout:
                hint = ": an adapter needs peft_config and base_sync_done" if LORA_NAME.fullmatch(name) else None
                raise WeightSyncError(f"the model has no tensor {sent}{hint or did_you_mean(name, self.layout)}")
            check_fit(sent, tensors[sent], self.layout[name].shape, self.layout[name].is_floating_point())
        return names

    def check_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings) -> list[LoraLayer]:
        return read_adapter(self, tensors, settings)

    def load(self, bucket: Mapping[str, Tensor], checksums: Mapping[str, int] | None = None) -> set[str]:
        """Write one bucket. Its names stay untrusted until the caller has seen the update end.

        `checksums` come from a sender that has checked the values itself.
        """
        names = self.check_base(bucket)
        tensors = {sent: tensor.to(self.device) for sent, tensor in bucket.items()}
        checksums = checksums or checked_checksums(tensors.items(), self.dtype)
        if written := {piece for name in names.values() for piece in self.pieces(name)}:
            self.changes, self._base_fingerprint = self.changes + 1, None
            self._never_loaded -= written
            self.untrusted |= written
            # A piece's checksum is not its whole's, so a sender that has the whole will send it again.
            self._checksums |= {self.whole(name): checksums[sent] for sent, name in names.items()}
            self._replaced = {
                name: was for name, was in self._replaced.items() if written.isdisjoint(self.pieces(name))
            }
            self.write({names[sent]: tensor for sent, tensor in tensors.items()})
        return written

    def load_stored(self, names: set[str]) -> None:
        """Those of them that the checkpoint has."""
        for bucket in self.stored(names):
            checksums = dict(zip(bucket, cast_checksums(bucket.values(), self.dtype), strict=True))
            self._checkpoints_checksums |= checksums
            loaded = self.load(bucket, checksums)
            self.untrusted -= loaded

    def set_adapter(self, tensors: Mapping[str, Tensor], settings: LoraSettings | None) -> None:
        """Replace the adapter, or with no settings remove it. One that does not fit raises, and changes nothing.

        Tensors that are not a LoRA's, as from PEFT's `modules_to_save`, replace the base's while the adapter lasts.
        """
        tensors = {name: tensor.to(self.device) for name, tensor in tensors.items()}
        own = {name: tensor for name, tensor in tensors.items() if not LORA_NAME.fullmatch(name)}
        layers = self.check_adapter(tensors, settings) if settings else []
        own_names = self.check_base(own).values()
        checksums = checked_checksums(tensors.items(), self.dtype)
        dtype = (torch.float32 if settings and settings.float32 else self.dtype) if self.keeps_adapter_dtype else None
        terms = [(x.name, x.site.layer, make_term(x.site, x.down, x.up, x.scale, x.bias, dtype)) for x in layers]
        wholes = [(x.name, Term(x.down, x.up, x.scale, 0, x.bias)) for x in layers]
        term_checksums = checksums_of_terms(wholes, self.dtype)

        self.changes += 1
        components = settings and settings.components
        self._put_back(
            [name for name in self._replaced if not components or self.split(name)[0] in components], own_names
        )
        was_checkpoints = {name: self._replaced.get(name, self.is_checkpoints(name)) for name in own_names}
        if own:
            loaded = self.load(own, checksums)
            self.untrusted -= loaded
            self._replaced |= was_checkpoints
        # Under an adapter the base is frozen, so whatever a trainer has not sent of it is the checkpoint's.
        if settings is not None:
            self.load_stored(set(self._never_loaded))
        kept = [entry for entry in self._adapter if components and self.split(entry[0])[0] not in components]
        self._install(sorted([*kept, *terms], key=lambda entry: entry[0]))
        kept_layers = {name for name, _, _ in kept}
        self._term_checksums = [entry for entry in self._term_checksums if entry[0] in kept_layers] + term_checksums

    @property
    def terms(self) -> list[tuple[str, Term]]:
        """The adapter, by the trainer's names of its layers."""
        return [(name, term) for name, _, term in self._adapter]

    def move_adapter(self, device: torch.device) -> None:
        """An adapter arrives after the launch, and so lies outside the memory that sleep frees."""

        def moved(term: Term) -> Term:
            tensors: dict[str, Any] = {name: tensor.to(device) for name, tensor in term.tensors.items()}
            return replace(term, **tensors)

        self._install([(name, layer, moved(term)) for name, layer, term in self._adapter])

    def fingerprint(self) -> str:
        """Read back from the engine's own memory."""
        if self._base_fingerprint is None:
            self._base_fingerprint = to_host([checksum(parameter) for parameter in self.parameters()])
        adapter = to_host([checksum(x) for _, _, term in self._adapter for x in term.tensors.values()])
        scales = [(name, term.scale) for name, _, term in self._adapter]
        return hashlib.blake2b(repr([self._base_fingerprint, adapter, scales]).encode(), digest_size=16).hexdigest()

    def _put_back(self, names: Iterable[str], replaced_again: Collection[str]) -> None:
        """What the last adapter replaced. A value that the checkpoint does not have must be sent again."""
        leaving = {name: self._replaced.pop(name) for name in names if name not in replaced_again}
        self.untrusted.update(*map(self.pieces, leaving))
        self.load_stored({name for name, was_checkpoints in leaving.items() if was_checkpoints})

    def _install(self, adapter: list[tuple[str, Any, Term]]) -> None:
        before, terms = {layer for _, layer, _ in self._adapter}, defaultdict(list)
        for _, layer, term in adapter:
            terms[layer].append(term)
        for layer in before | terms.keys():
            set_terms(layer, terms[layer])
        self._adapter = adapter
