import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omni_rollout.base.errors import InputError
from omni_rollout.files import recipes
from omni_rollout.files.recipes import load_recipe

RECIPE = """\
model:
  path: modèle
rollout:
  n: 4
  pipeline:
    height: 64
  algo:
    noise_level: 1e-3
"""
EXPECTED = {"model": {"path": "modèle"}, "rollout": {"n": 4, "pipeline": {"height": 64}, "algo": {"noise_level": 1e-3}}}
VERL = """\
data: {size: 64}
trainer: {folder: "${now:%H}"}
actor_rollout_ref:
  actor: {lr: "${nowhere}"}
  model: {path: m, local_path: "???", algorithm: flow_grpo}
  rollout:
    _target_: verl_omni.RolloutConfig
    seed: 1
    profiler: {tool: "${nowhere}", ranks: [0]}
    pipeline: {height: "${data.size}", width: "${actor_rollout_ref.rollout.pipeline.height}"}
"""


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("recipes") / "recipe.yaml"

    def load(content, *overrides):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_recipe(path, overrides)

    return load


@pytest.mark.parametrize(
    "content",
    [
        RECIPE,
        RECIPE.encode("utf-8-sig"),
        RECIPE.replace("\n", "\r\n").encode("utf-16"),
        "---\n" + RECIPE.replace("4\n", "4  # four\n", 1),
        "size: 64\n" + RECIPE.replace("64", "${size}"),
        "size: &size 64\n" + RECIPE.replace("64", "*size"),
        json.dumps(EXPECTED),
    ],
    ids=lambda _: "",
)
def test_yaml_as_people_save_it(load, content):
    assert load(content) == EXPECTED


@given(st.lists(st.text("ab:# \t\xa0", max_size=8).map(lambda line: f"x{line}"), min_size=1, max_size=4))
def test_a_block_scalar_is_left_as_it_was_written(load, lines):
    block = "".join(f"    {line}\n" for line in lines)
    assert load(f"rollout:\n  template: |\n{block}")["rollout"]["template"] == "\n".join(lines) + "\n"


def test_a_whole_verl_omni_config(load):
    assert load(VERL, "data.size=96") == {
        "model": {"path": "m", "algorithm": "flow_grpo"},
        "rollout": {"seed": 1, "profiler": {"ranks": [0]}, "pipeline": {"height": 96, "width": 96}},
    }


def test_overrides_find_their_places():
    overrides = [
        *("noise_level=1.2", "height=64", "sde_window_range=[0,3]", "dtype=float32", "+rollout.anything=null"),
        *("engine_kwargs.vllm_omni.a=1e-3", "++actor_rollout_ref.model.path=a=b", "n=2", "rollout.n=3"),
    ]
    assert load_recipe(None, overrides) == {
        "model": {"path": "a=b"},
        "rollout": {
            "algo": {"noise_level": 1.2, "sde_window_range": [0, 3]},
            "pipeline": {"height": 64},
            "engine_kwargs": {"vllm_omni": {"a": 1e-3}},
            **{"dtype": "float32", "anything": None, "n": 3},
        },
    }


def test_a_bare_key_replaces_every_copy(load):
    assert load("rollout: {pipeline: {noise_level: 1}}", "noise_level=2")["rollout"] == {"pipeline": {"noise_level": 2}}
    recipe = load(VERL, f"seed={2**64 - 1}", "algorithm=dpo")
    assert recipe["rollout"]["algo"] == {"seed": 2**64 - 1}
    assert (recipe["rollout"]["seed"], recipe["model"]["algorithm"]) == (2**64 - 1, "dpo")


def test_a_bare_key_lands_where_the_server_reads_it(load):
    recipe = load("rollout: {engine_kwargs: {omni_rollout: {sampling: {height: 1}}}}", "height=2", "algorithm=dpo")
    assert recipe["rollout"] == {"engine_kwargs": {"omni_rollout": {"sampling": {"height": 2}}}}
    assert recipe["model"] == {"algorithm": "dpo"}


def test_an_override_fills_an_empty_section(load):
    assert load("model:\nrollout:\n  algo:\n", "noise_level=2") == {
        "model": {},
        "rollout": {"algo": {"noise_level": 2}},
    }


def test_shipped_recipes_go_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "SHIPPED", tmp_path)
    (tmp_path / "small.yaml").write_text(RECIPE, "utf-8")
    assert load_recipe("small") == EXPECTED
    with pytest.raises(InputError, match=r"shipped recipes \(small\); did you mean 'small'"):
        load_recipe("smal")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n", "is empty"),
        ("- a\n", "must be a YAML mapping"),
        ("a cat", "must be a YAML mapping"),
        (RECIPE + "  n: 5\n", "duplicate key n"),
        (RECIPE + "\tdtype: x\n", "line 9.*spaces, not tabs"),
        (RECIPE.replace("  ", "\t"), "line .*spaces, not tabs"),
        (RECIPE.replace(": ", ":\xa0"), "line .* is not valid YAML|must be a mapping"),
        (RECIPE.encode("cp1252"), "line 2.*UTF-8"),
        (RECIPE.replace("rollout", "rolout"), "did you mean 'rollout'"),
        (RECIPE.replace("64", "${size}"), "rollout.pipeline.height: cannot be resolved"),
        (RECIPE.replace("64", "${size"), "not a valid config"),
        ("model: a/b\n", "model: must be a mapping"),
        ("actor_rollout_ref: 1\n", "actor_rollout_ref: must be a mapping"),
        (VERL + RECIPE, "keep one form"),
        ("defaults: [rollout: diffusion]\n" + VERL, "--cfg job"),
    ],
    ids=lambda value: value if len(value) < 30 and isinstance(value, str) else "",
)
def test_bad_files(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("noise_levl=1", "did you mean 'noise_level'"),
        ("path=x", "did you mean 'model.path'"),
        ("rollout.height=64", "rollout.pipeline.height"),
        ("height", "key=value"),
        ("=1", "key=value"),
        ("height=[1", "height: cannot be set"),
        ("rollout=3", "rollout: must be a mapping"),
    ],
)
def test_bad_overrides(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe(None, [override])


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(0, len(RECIPE)), st.integers(0, 8), st.text(":-[]{}$&*!?#'\"\t\n .a1", max_size=4))
def test_a_mangled_recipe_gives_plain_values_or_one_line(load, start, length, noise):
    try:
        recipe = load(RECIPE[:start] + noise + RECIPE[start + length :], f"height={noise}")
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert list(json.loads(json.dumps(recipe))) == ["model", "rollout"]


def test_a_local_path_stands_in_for_the_hubs_name(load):
    assert load("model: {path: hub/name, local_path: /copy}")["model"] == {"path": "/copy"}
