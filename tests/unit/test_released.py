"""Programs keep working: all that each release offered is still there. Never edit their lists."""

import json
import pkgutil
from pathlib import Path

import pytest

from omni_rollout.cli.main import app
from omni_rollout.http.app import build_pool_app
from omni_rollout.pipelines.registry import BUILT_IN, family_class
from omni_rollout.tokens.app import build_token_app
from tests.public_surface import arguments_of, flags_of, routes_of
from tests.unit.pool.fakes import fake_pool

FIXTURES = Path(__file__).parents[1] / "fixtures"
RELEASES = {"1231d01": FIXTURES / "released.json", "f467493": FIXTURES / "f467493" / "released.json"}
WITHDRAWN = ("masks_padding",)
"""No page showed it, and a family that sets it runs as before: no pass is padded."""
KEY_HOLDERS = {
    "config": "api.config:RolloutConfig",
    "model_config": "api.config:ModelConfig",
    "options": "api.config:Options",
    "sampling": "sampling.settings:SamplingSettings",
    "token sampling": "tokens.settings:TokenSettings",
    "beams": "tokens.settings:BeamSettings",
    "pooling": "tokens.settings:PoolingSettings",
    "pool": "pool.options:PoolOptions",
    "client": "http.client:ClientOptions",
}


@pytest.fixture(params=RELEASES)
def offered(request):
    return json.loads(RELEASES[request.param].read_text())


def takes_the_same_calls(released, current):
    by_position = [argument for argument in released if not argument.startswith("*")]
    added = {argument.lstrip("*") for argument in current} - {argument.lstrip("*") for argument in released}
    kept = all(argument in current or argument.removeprefix("*") in current for argument in released)
    return current[: len(by_position)] == by_position and kept and all("=" in argument for argument in added - {""})


def test_every_name_takes_the_arguments_that_it_took(offered):
    changed = {}
    for name, released in offered["names"].items():
        if name.endswith(WITHDRAWN):
            continue
        found = pkgutil.resolve_name(name)
        if released is not None and not takes_the_same_calls(released, arguments_of(found)):
            changed[name] = released, arguments_of(found)
    assert changed == {}


@pytest.mark.parametrize("current", [["b=1", "a"], ["a"], ["a", "b=2"], ["a", "*b=1"], ["a", "b=1", "*c"]])
def test_a_changed_signature_is_noticed(current):
    assert takes_the_same_calls(["a", "b=1"], ["a", "b=1", "c=None", "**"])
    assert not takes_the_same_calls(["a", "b=1"], current)


def test_every_flag_key_and_route_is_still_taken(offered):
    with fake_pool() as (pool, _):
        routes = {"service": build_pool_app(pool, None, 1, 1), "token replica": build_token_app(None, None)}
    current = {
        "flags": flags_of(app),
        "keys": {kind: pkgutil.resolve_name(f"omni_rollout.{name}").model_fields for kind, name in KEY_HOLDERS.items()},
        "routes": {kind: routes_of(served) for kind, served in routes.items()},
    }
    current["keys"] |= {name: family_class(name).settings_class.model_fields for name in BUILT_IN}
    released = {(part, kind, entry) for part in current for kind, listed in offered[part].items() for entry in listed}
    assert [(part, kind, entry) for part, kind, entry in released if entry not in current[part][kind]] == []
