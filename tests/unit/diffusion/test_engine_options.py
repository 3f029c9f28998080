"""Each option of `vllm serve --omni` has an effect, is refused, or is reported as having none."""

from pathlib import Path

import pytest
from vllm_omni.entrypoints.cli import serve
from vllm_omni.utils.tracking_parser import TrackingArgumentParser

from omni_rollout import InputError
from omni_rollout.api.config import ServerConfig
from omni_rollout.diffusion.launching.engine_options import JUDGED, MISLEADING, idle_options
from omni_rollout.diffusion.launching.launch import engine_arguments

IDLE = Path(__file__).with_name("idle_options.txt")


def upstreams_options():
    command = serve.cmd_init()[0].subparser_init(TrackingArgumentParser().add_subparsers(dest="subparser"))
    return {action.dest for action in command._actions}


def test_no_option_has_appeared_that_nobody_has_judged():
    """Put a new one into engine_options.py if it acts on a diffusion replica, and otherwise into the list."""
    assert upstreams_options() - JUDGED - set(IDLE.read_text().split()) == set()


@pytest.mark.parametrize("key", MISLEADING)
def test_an_option_that_would_mislead_is_refused_by_name(key):
    config = ServerConfig.read({"engine_kwargs": {"vllm_omni": {key: 7}}}, {"path": "a"})
    with pytest.raises(InputError, match=f"vllm_omni.{key}: cannot be 7"):
        engine_arguments(config, "a", {})


def test_an_idle_option_is_reported():
    [message] = idle_options({"request_batch_max_wait_ms": 10, "max_num_seqs": 4, "block_size": None})
    assert "request_batch_max_wait_ms has no effect" in message


@pytest.mark.parametrize(
    ("config", "split"),
    [
        ({"ulysses_degree": 2}, (1, 2)),
        ({"tensor_model_parallel_size": 8, "engine_kwargs": {"vllm_omni": {"usp": 4}}}, (2, 4)),
        ({"ulysses_degree": 2, "engine_kwargs": {"vllm_omni": {"tensor_parallel_size": 3}}}, (3, 2)),
    ],
)
def test_the_sequence_is_split_over_the_replicas_own_devices(config, split):
    arguments = engine_arguments(ServerConfig.read(config, {"path": "a"}), "a", {})
    assert (arguments.tensor_parallel_size, arguments.ulysses_degree) == split
