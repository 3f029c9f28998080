"""A launch beside a verl-omni that has keys which we do not know, and beside a verl that has moved its parts."""

import re
import sys

import pytest
from verl.trainer.ppo.v1 import replay_buffer
from verl.workers.rollout.llm_server import LLMServerManager

from omni_rollout.base.errors import InputError
from omni_rollout.pipelines.registry import open_family
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.verl import group_order, routing, settings, trainer_defaults, training_run, versions
from omni_rollout.verl.balancer import VerlsBalancer
from tests.unit.verl.configs import OPTIONS, script
from tests.unit.verl.test_rules import failures

CLASSES = """
from dataclasses import dataclass, field

@dataclass
class Pipeline:
    anchor_scale: float = 4.5

@dataclass
class DiffusionRolloutConfig:
    name: str
    stages: int = 1
    checks_media: bool = True
    writer: dict = field(default_factory=lambda: {"top_k": 0, "length": 1024})
    pipeline: Pipeline = field(default_factory=Pipeline)
"""
COMPOSED = """
trainer: {n_gpus_per_node: 8}
actor_rollout_ref:
  rollout:
    name: ???
    stages: 2
    width_of_a_node: ${trainer.n_gpus_per_node}
    val_kwargs: {pipeline: {anchor_scale: 1.0}}
"""


@pytest.fixture
def newer(tmp_path, monkeypatch):
    package = tmp_path / "newer_trainer"
    for name, text in {"__init__.py": "", "workers/config.py": CLASSES, trainer_defaults.COMPOSED: COMPOSED}.items():
        (package / name).parent.mkdir(parents=True, exist_ok=True)
        (package / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(trainer_defaults, "PACKAGE", package.name)
    monkeypatch.setattr(settings, "installed", lambda _: "0.3.0")
    trainer_defaults.default_rollouts.cache_clear()
    yield
    trainer_defaults.default_rollouts.cache_clear()
    for name in [name for name in sys.modules if name.startswith(package.name)]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.stages": 1, "rollout.checks_media": True, "rollout.writer": {"top_k": 0, "length": 1024}},
        {"rollout.checkpoint_engine.backend": "omni_delta_sharded"},
        {"rollout.stages": 2, "rollout.width_of_a_node": 8},
        {"rollout.pipeline.anchor_scale": 4.5, "rollout.val_kwargs.pipeline.anchor_scale": 1.0},
        {"rollout.ulysses_degree": 1, "rollout.enable_prompt_embed_cache": True, "rollout.pipeline.output_type": "np"},
    ],
)
def test_a_default_is_neither_refused_nor_warned_of(newer, caplog, changes):
    assert failures(changes) == []
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rollout.stages": 3}, "rollout.stages is 3"),
        ({"rollout.checks_media": False}, "rollout.checks_media is False"),
        ({"rollout.writer": {"top_k": 5, "length": 1024}}, "rollout.writer is"),
        ({"rollout.stagse": 1}, "rollout.stagse is 1"),
        ({"rollout.pipeline.anchor_scale": 3.0}, "anchor_scale: unknown key"),
        ({"rollout.val_kwargs.pipeline.anchor_scale": 3.0}, "val_kwargs: anchor_scale: unknown key"),
        ({"rollout.algo.noise_levl": 1.0}, "did you mean 'noise_level'"),
        ({"rollout.checkpoint_engine.backend": "delta_sharded"}, "set it to verl-omni's omni_delta_sharded"),
        (
            {"rollout.ulysses_degree": 4, "rollout.tensor_model_parallel_size": 2},
            "tensor_model_parallel_size=8 and engine_kwargs.vllm_omni.ulysses_degree=4",
        ),
    ],
)
def test_what_the_user_has_set_and_we_do_not_serve_is_refused_by_name(newer, changes, message):
    [failure] = failures(changes)
    assert message in failure


def test_a_request_may_carry_a_default_and_no_other_value(newer):
    config = settings.server_config(script().actor_rollout_ref.rollout, "hybrid", {})
    defaults, family = config["engine_kwargs"]["omni_rollout"]["sampling"], open_family(TOY_MODEL)
    assert family.read_settings(defaults | {"anchor_scale": 4.5}).for_verl_omni
    with pytest.raises(InputError, match="anchor_scale: unknown key"):
        family.read_settings(defaults | {"anchor_scale": 2.0})


def test_a1139ba_keeps_its_own_conventions(monkeypatch):
    monkeypatch.setattr(settings, "installed", lambda _: "0.2.0rc1")
    config = settings.server_config(script().actor_rollout_ref.rollout, "hybrid", {})
    assert "for_verl_omni" not in config["engine_kwargs"]["omni_rollout"]["sampling"]


async def with_a_router(self, router_spec): ...


def without_a_table(self, servers): ...


@pytest.mark.parametrize(
    ("owner", "name", "value", "warning"),
    [
        (LLMServerManager, "_init_global_load_balancer", with_a_router, "spread each group .*makes its balancer"),
        (LLMServerManager, "get_client", with_a_router, "spread each group .*makes its client"),
        (LLMServerManager, "get_client", None, "spread each group .*get_client"),
        (VerlsBalancer, "__init__", without_a_table, "spread each group .*_inflight_requests"),
        (replay_buffer, "ReplayBuffer", None, "mix prompts.*ReplayBuffer"),
    ],
)
def test_a_patch_whose_target_has_moved_is_left_out_with_a_warning(monkeypatch, caplog, owner, name, value, warning):
    assert routing.what_has_moved() is None
    monkeypatch.delattr(owner, name) if value is None else monkeypatch.setattr(owner, name, value)
    if owner is replay_buffer:
        monkeypatch.setattr(training_run, "train_group_by_group", group_order.train_group_by_group.__wrapped__)
    else:
        monkeypatch.setattr(training_run, "route_our_way", routing.route_our_way.__wrapped__)
    before = dict(vars(LLMServerManager)) if owner is not replay_buffer else None
    training_run._keep_groups_whole(script({f"{OPTIONS}.exact_batch": 16, "trainer.use_v1": owner is replay_buffer}))
    [record] = caplog.records
    assert re.search(warning, record.getMessage())
    assert before in (None, dict(vars(LLMServerManager)))


@pytest.mark.parametrize(
    ("version", "level", "words"),
    [("0.2.0rc1", "ok", "run whole"), ("0.3.1", "warn", "only been read"), ("0.4.0", "warn", "neither run nor read")],
)
def test_doctor_says_whether_a_release_was_run_or_only_read(monkeypatch, version, level, words):
    monkeypatch.setattr(versions, "installed", lambda _: version)
    assert versions.standing().level == level and words in versions.standing().message


def test_the_switches_for_batch_invariant_kernels_reach_a_replica(monkeypatch):
    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)
    monkeypatch.setenv("VLLM_OMNI_DIFFUSION_BATCH_INVARIANT", "0")
    expected = {"VLLM_BATCH_INVARIANT": "1", "VLLM_OMNI_DIFFUSION_BATCH_INVARIANT": "0"}
    assert settings.batch_invariance({"full_determinism": True}) == expected
    assert "VLLM_BATCH_INVARIANT" not in settings.batch_invariance({"full_determinism": False})
