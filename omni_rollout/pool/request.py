"""A caller's request for samples of one prompt, and the attempts that are made at them."""

import hashlib
import itertools
import secrets
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from omni_rollout.api.request import Request, read_group_size
from omni_rollout.base.errors import InputError
from omni_rollout.base.validation import as_dict, plain, read_integer

NOT_THE_PROMPT = ("sampling_params", "priority", "resume_from")
_arrivals = itertools.count()


@dataclass(eq=False)
class Placement:
    """What routing remembers of a request between its attempts."""

    arrival: int = field(default_factory=lambda: next(_arrivals))
    home: Any = None
    """The replica that holds its caches."""
    avoid: Any = None
    """The replica that last failed it."""
    crowd: int | None = None
    """The most attempts that it may share a replica with, its own included, once replicas have died under it."""
    lost: Any = None
    """The last replica that died under it."""


@dataclass(frozen=True)
class Attempt:
    """One call to a replica, for some of a request's samples."""

    arguments: dict[str, Any]
    """Those of `generate`, or of `generate_group` if they hold `n`."""
    placement: Placement
    spare: bool = False

    @property
    def request_id(self) -> str:
        return self.arguments["request_id"]

    @property
    def is_group(self) -> bool:
        return "n" in self.arguments

    @property
    def can_be_halved(self) -> bool:
        return self.size > 1 and not self.arguments["branch_points"]

    @property
    def size(self) -> int:
        return self.arguments.get("n", 1)


@dataclass(frozen=True)
class RequestDefaults:
    """What the config says for a request that does not."""

    seed: int | None = None
    branch_points: Sequence[int] = ()


@dataclass(frozen=True)
class PoolRequest:
    request_id: str
    arguments: dict[str, Any]
    n: int
    seed: int
    seeded: bool
    """Whether the caller chose the seed."""
    branch_points: Any
    resume_from: Any

    @classmethod
    def read(cls, request: Any, grouped: bool, defaults: RequestDefaults) -> "PoolRequest":
        """The seed is fixed here, so that every attempt at a sample gives the same one."""
        if not isinstance(request, Mapping):
            raise InputError(f"must be a mapping of generate's arguments, not {type(request).__name__}", "request")
        arguments = dict(request)
        if not grouped and arguments.keys() & {"n", "branch_points"}:
            raise InputError("asks for a group: use generate_groups or stream_groups", "n")
        n, branch_points = read_group_size(arguments.pop("n", 1)), plain(arguments.pop("branch_points", None))
        if branch_points is None:
            branch_points = list(defaults.branch_points) if grouped else []
        Request.of(arguments)
        request_id, resume_from = arguments.pop("request_id", None), arguments.pop("resume_from", None)
        if request_id is not None and not isinstance(request_id, str):
            raise InputError(f"must be a string (got {request_id!r:.80})", "request_id")
        if resume_from is not None and (n > 1 or branch_points):
            raise InputError("continues one sample, not a group", "resume_from")
        settings = arguments["sampling_params"] = as_dict(arguments.get("sampling_params"), "sampling_params")
        # A rendered request brings settings of its own.
        rendered = arguments["prompt_ids"] if isinstance(arguments.get("prompt_ids"), Mapping) else {}
        seeds = settings.get("seed"), as_dict(rendered.get("sampling_params"), "prompt_ids").get("seed"), defaults.seed
        seed = next((seed for seed in seeds if seed is not None), None)
        # 62 bits, so that counting up stays within the signed 64 that vLLM takes.
        fixed = secrets.randbits(62) if seed is None else read_integer(seed, "seed")
        return cls(request_id or uuid.uuid4().hex, arguments, n, fixed, seed is not None, branch_points, resume_from)

    @property
    def settings(self) -> dict[str, Any]:
        return self.arguments["sampling_params"]

    def seed_of(self, index: int) -> int:
        """The leaves of a tree share their seed."""
        return self.seed if self.branch_points or not index else (self.seed + index) % 2**64

    def arguments_for(self, samples: range, request_id: str, partial: Any) -> dict[str, Any]:
        settings = self.settings | {"seed": self.seed_of(samples.start)}
        arguments = self.arguments | {"request_id": request_id, "sampling_params": settings}
        if partial is not None:
            return arguments | {"resume_from": partial}
        if self.branch_points or len(samples) > 1:
            return arguments | {"n": len(samples), "branch_points": self.branch_points}
        return arguments

    def prompt_hash(self) -> str:
        return _digest({name: value for name, value in self.arguments.items() if name not in NOT_THE_PROMPT})

    def identity(self) -> str:
        """Equal for requests that ask for the same samples."""
        return _digest([self.prompt_hash(), self.settings | {"seed": self.seed}, self.n, self.branch_points])


def _digest(value: Any) -> str:
    return hashlib.blake2b(repr(_spelled_out(value)).encode(errors="backslashreplace"), digest_size=12).hexdigest()


def _spelled_out(value: Any) -> Any:
    """In a form whose `repr` leaves nothing out, as an array's or an image's does."""
    if isinstance(value, Mapping):
        return sorted((str(key), _spelled_out(item)) for key, item in value.items() if item is not None)
    if isinstance(value, list | tuple):
        return [_spelled_out(item) for item in value]
    if isinstance(value, Image.Image):
        pixels = hashlib.blake2b(value.tobytes()).digest()
        return value.mode, value.size, value.getpalette(), value.info, pixels
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) < 2:
        return value.tolist()
    if hasattr(value, "detach"):
        return str(value.dtype), _spelled_out(value.detach().cpu().double().numpy())
    if hasattr(value, "tobytes"):
        return str(getattr(value, "dtype", "")), value.shape, hashlib.blake2b(value.tobytes()).digest()
    return value
