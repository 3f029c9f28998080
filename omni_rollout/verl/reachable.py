"""Where verl can call a reward model from another node."""

import os

from omni_rollout.api.options import Options
from omni_rollout.base.errors import InputError
from omni_rollout.routes.guard import KEY_VARIABLE


def reward_routes(options: Options, is_beside_the_router: bool) -> tuple[bool, str | None]:
    """Whether to serve on the node's address, and behind which key. verl's one router passes a caller's key on."""
    if options.open_routes or is_beside_the_router:
        return options.open_routes, None
    if key := os.environ.get(KEY_VARIABLE):
        return True, key
    raise InputError(
        "must be true for a reward model on another node than the trainer's driver, if everyone on the cluster's "
        f"network may call it. Otherwise set {KEY_VARIABLE}, and send that key from the reward function",
        "engine_kwargs.omni_rollout.open_routes",
    )
