import subprocess
import sys
from dataclasses import dataclass, field

import pytest
from omegaconf import OmegaConf

from omni_rollout import InputError, RolloutMode
from omni_rollout.api.config import ServerConfig
from omni_rollout.verl.rules.agreement import disagreements
from omni_rollout.verl.settings import server_config
from omni_rollout.verl.trainer_config import TrainerConfig


@dataclass
class TrainersConfig:
    dtype: str = "bf16"
    temperature: float = 1.0
    algo: dict = field(default_factory=lambda: {"noise_level": 1.2, "_target_": "a.Class"})


def test_dicts_dataclasses_and_omegaconf_read_alike():
    plain = vars(TrainersConfig())
    model = OmegaConf.create({"path": "a", "local_path": None, "algorithm": "???", "tokenizer": "${gone}"})
    for config in (plain, TrainersConfig(), OmegaConf.create(plain)):
        read = ServerConfig.read(config, model)
        assert (read.rollout.dtype, read.model.path, read.sampling_defaults["noise_level"]) == ("bfloat16", "a", 1.2)


def test_a_misspelt_option_is_refused():
    with pytest.raises(InputError, match="did you mean 'pixel_dtype'"):
        ServerConfig.read({"engine_kwargs": {"omni_rollout": {"pixel_dtyp": "uint8"}}}, {"path": "a"})


@pytest.mark.parametrize(
    ("mode", "load_format", "sleeps"),
    [(RolloutMode.HYBRID, "dummy", True), ("colocated", "auto", True), ("standalone", "auto", False)],
)
def test_verls_replica_sets_what_its_trainer_assumes(mode, load_format, sleeps):
    given = {"load_format": "dummy", "engine_kwargs": {"omni_rollout": {"sampling": {"tail_steps": 2}}}}
    config = ServerConfig.read(server_config(given, mode, {}), {"path": "a"})
    assert (config.rollout.load_format, config.rollout.free_cache_engine) == (load_format, sleeps)
    assert config.options.pixel_dtype == "uint8"
    assert config.options.sampling == {"tail_steps": 2, "whole_timesteps": True}


@pytest.mark.parametrize(
    ("rollout", "model", "message"),
    [
        ({"algo": {"noise_level": 1.2}}, {"algo": {"noise_level": 0.7}}, "model.algo.noise_level is 0.7"),
        ({"pipeline": {"true_cfg_scale": 1.0}}, {"architecture": "WanPipeline"}, "guidance_scale=5.0 and trains"),
        ({"engine_kwargs": {"omni_rollout": {"sampling": {"sde_type": "cps"}}}}, {}, "set rollout.algo.sde_type"),
    ],
)
def test_a_trainer_that_would_replay_something_else_is_caught(rollout, model, message):
    [found] = disagreements(TrainerConfig.of_sections(rollout, model))
    assert message in found


def test_the_package_and_the_commands_help_load_nothing_heavy():
    code = "import sys, omni_rollout.cli.main; sys.exit(' '.join({'torch', 'ray', 'vllm'} & set(sys.modules)) or 0)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
