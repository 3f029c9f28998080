"""The estimate of a rank's memory, and encoders that stay on the host."""

import copy
import json
import re

import pytest
import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm_omni.diffusion.config import set_current_diffusion_config
from vllm_omni.diffusion.data import TransformerConfig
from vllm_omni.platforms import current_omni_platform

from omni_rollout import InputError
from omni_rollout.api.config import ServerConfig
from omni_rollout.cli.checks.memory import check_memory
from omni_rollout.diffusion.extension import DiffusionExtension
from omni_rollout.diffusion.launching import memory_plan
from omni_rollout.diffusion.launching.footprint import Footprint
from omni_rollout.diffusion.launching.peak import peak_bytes
from omni_rollout.diffusion.model.encoder_offload import EncoderOffload
from omni_rollout.diffusion.model.weight_loader import TransformerLoader
from omni_rollout.diffusion.pipeline import make_transformer
from omni_rollout.files.recipes import compose, load_recipe, shipped_recipes
from omni_rollout.pipelines.registry import open_family
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.published import without_weights
from omni_rollout.tiny.size import Size
from tests.e2e.support import request

FAMILIES = ["qwen-image", "sd3", "flux", "flux2-klein", "z-image", "wan", "ltx2", "minimax-h3"]
LARGEST = ("minimax_h3_diffusion_nft", "wan22_dance_grpo", "ltx2_flow_grpo", "qwen_image_flow_grpo")
RECIPES = [pytest.param(x, marks=[pytest.mark.slow] * (x not in LARGEST)) for x in shipped_recipes() if x != "demo"]


def options(**ours):
    return {"dtype": "float32", "engine_kwargs": {"omni_rollout": ours}}


@pytest.mark.parametrize("name", RECIPES)
def test_every_recipe_fits_80_gb(name, tmp_path):
    path = None
    if name.startswith("bagel"):
        config = json.loads((sizes := build_tiny_model("bagel", tmp_path) / "config.json").read_text())
        config["llm_config"] |= {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
        config["llm_config"] |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
        sizes.write_text(json.dumps(config))
        path = str(tmp_path)
    findings = list(check_memory(compose(name), path, 79.1))
    print(name, *(finding.message for finding in findings), sep="\n  ")
    assert {finding.level for finding in findings} == {"ok"}, findings


def test_a_model_that_cannot_fit_is_refused_with_the_settings_that_would():
    recipe = compose("minimax_h3_diffusion_nft", ["tensor_model_parallel_size=1"])
    with pytest.raises(InputError, match=r"transformer 6\d\.\d.* would fit with tensor_model_parallel_size=[48]"):
        list(check_memory(recipe, None, 48))


def test_a_launch_that_cannot_fit_reads_no_weights(tmp_path):
    folder = without_weights("Qwen/Qwen-Image", tmp_path, frozen_parts_too=True)
    config = {"engine_kwargs": {"omni_rollout": {"device_memory": 24}}}
    with pytest.raises(InputError, match=r"transformer 38\.1.*device has 24"), BlockingServer(config, {"path": folder}):
        pass


def test_the_peak_counts_what_is_alive_at_once():
    def work():
        first = torch.empty(1000, device="meta")
        second = first[:500] + 1
        del first
        return second.view(5, 100) * 2

    assert peak_bytes(work) == (4 * 1500, 4 * 1500)


@pytest.mark.parametrize("by_layer", [False, True])
def test_an_encoder_is_on_the_device_only_while_it_is_needed(by_layer):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 8), 3, torch.nn.LayerNorm(8))
    offload, seen = EncoderOffload([encoder], torch.device("meta"), by_layer), []
    encoder.layers[1].linear1.register_forward_pre_hook(
        lambda *_: seen.extend(layer.linear1.weight.is_meta for layer in encoder.layers)
    )
    with offload.on_device():
        encoder(torch.empty(2, 8, device="meta"))
    with pytest.raises((RuntimeError, AssertionError)), offload.on_device():
        encoder(torch.empty(2, 7, device="meta"))
    assert seen == [not by_layer, True, not by_layer]
    assert not any(parameter.is_meta for parameter in encoder.parameters())


def test_encoders_that_do_not_fit_whole_come_a_layer_at_a_time(caplog):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(8, 2, 8), 3)
    offload = EncoderOffload([encoder], torch.device("meta"), by_layer=False)

    def with_room_for(layers):
        def check(*_):
            if sum(layer.linear1.weight.is_meta for layer in encoder.layers) > layers:
                raise torch.OutOfMemoryError

        with encoder.layers[1].linear1.register_forward_pre_hook(check):
            return offload.run(lambda: encoder(torch.empty(2, 8, device="meta"))).shape

    assert (with_room_for(3), offload.by_layer, caplog.text) == ((2, 8), False, "")
    assert (with_room_for(1), offload.by_layer) == ((2, 8), True)
    assert "a layer at a time" in caplog.text
    with pytest.raises(torch.OutOfMemoryError):
        with_room_for(0)
    assert not any(parameter.is_meta for parameter in encoder.parameters())


@pytest.mark.parametrize(("free", "placement"), [(79, "device"), (62, "host"), (51, "layers"), (20, "layers")])
def test_the_encoders_home_follows_what_a_trainer_has_left_free(qwen_on_a_gpu, monkeypatch, free, placement):
    monkeypatch.setattr(type(current_omni_platform), "get_free_memory", lambda *_: free * 2**30)
    assert qwen_on_a_gpu(1000).placement_on_this_device() == placement


def test_the_copy_goes_to_a_file_where_the_host_cannot_hold_that_of_every_replica(qwen_on_a_gpu, caplog):
    assert (qwen_on_a_gpu(480).copy_is_in_memory, qwen_on_a_gpu(450).copy_is_in_memory) == (True, False)
    assert "8 replica(s) need 52.9 GiB each" in caplog.text


@pytest.fixture
def qwen_on_a_gpu(tmp_path, monkeypatch):
    recipe = load_recipe("qwen_image_flow_grpo")
    config = ServerConfig.read(recipe["rollout"] | {"n_gpus_per_node": 8}, recipe["model"])
    family = open_family(without_weights("Qwen/Qwen-Image", tmp_path, frozen_parts_too=True))
    monkeypatch.setattr(type(current_omni_platform), "has_own_memory", True, raising=False)
    monkeypatch.setattr(memory_plan, "device_memory", lambda config: 80 * 2**30)
    monkeypatch.setattr(memory_plan, "get_used_memory", lambda: 0)

    def planned(host_gib):
        monkeypatch.setattr(memory_plan, "get_system_memory", lambda: host_gib * 2**30)
        return memory_plan.plan_memory(family, config, 32_768, sleeps=True)

    return planned


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_are_equal_to_the_bit_wherever_the_encoders_stay(tmp_path, family, monkeypatch):
    from omni_rollout.api.request import Request
    from omni_rollout.diffusion.job import DiffusionJobMaker
    from omni_rollout.pipelines.requests import tokenize_prompts

    family = open_family(folder := build_tiny_model(family, tmp_path))
    family.load(torch.bfloat16, torch.device("cpu"), family.checkpoint.empty)
    maker = DiffusionJobMaker(family, ServerConfig.read({}, {"path": folder}), 1)
    job = maker.single(Request(**tokenize_prompts(family, "a red fox")))
    expected = family.encode(job.prompt, job.settings)
    offload = EncoderOffload(family.encoders.values(), torch.device("cpu"), by_layer=True)
    # Whatever is read outside its visit is then NaN.
    real = {x: x.clone() for encoder in family.encoders.values() for x in encoder.parameters()}
    for parameter in real:
        parameter.data.fill_(torch.nan)
    to = torch.Tensor.to
    monkeypatch.setattr(
        torch.Tensor, "to", lambda x, *a, **k: real[x] if k.get("non_blocking") and x in real else to(x, *a, **k)
    )
    with offload.on_device():
        torch.testing.assert_close(family.encode(job.prompt, job.settings), expected, atol=0, rtol=0)


def test_the_encoders_leave_a_device_that_is_too_small_for_them(tiny_qwen, caplog):
    config = ServerConfig.read(options(), {"path": tiny_qwen})
    model = Footprint.of(open_family(tiny_qwen), config)
    just_too_little = (model.sharded + model.unsharded + model.decoders + model.encoders) / 0.9 / 2**30
    embeddings = []
    caplog.set_level("WARNING")
    for ours in ({}, {"device_memory": just_too_little}):
        with BlockingServer(options(max_batch_tokens=1, **ours), {"path": tiny_qwen}) as server:
            embeddings.append(server.generate(**request(server)).extra_fields["prompt_embeds"])
            server.sleep()
            server.wake_up()
            assert server.generate(**request(server)).extra_fields["prompt_embeds"].equal(embeddings[0])
    assert "the encoders stay on the host" in caplog.text


def test_the_estimate_knows_which_layers_tensor_parallelism_leaves_whole(tiny_qwen, tmp_path, monkeypatch):
    def misjudged(worker, name):
        family = open_family(build_tiny_model(name, tmp_path / name, Size(heads=6)))
        od_config = copy.copy(worker.od_config)
        od_config.tf_model_config, family.dtype = TransformerConfig.from_dict(family.config), torch.float32
        with set_current_vllm_config(worker.vllm_config), set_current_diffusion_config(od_config):
            family.parts = {"transformer": make_transformer(family, od_config, "transformer")}
        policy, wrong = TransformerLoader(family), set()
        for layer in (each.removesuffix(".weight") for each in policy.layer_weights()):
            if re.search(r"(blocks|layers|refiner)\.\d+\.", layer) and (site := policy.linear_target(layer)):
                is_sharded = isinstance(site.layer, ColumnParallelLinear | RowParallelLinear)
                is_sharded = is_sharded and not site.layer.disable_tp
                if is_sharded == bool(re.search(family.whole_on_each_rank or "$^", layer)):
                    wrong.add(re.sub(r"\.\d+\.", ".N.", layer, count=1))
        return sorted(wrong)

    monkeypatch.setattr(DiffusionExtension, "misjudged", misjudged, raising=False)
    with BlockingServer(options(), {"path": tiny_qwen}) as server:
        found = {name: server.collective_rpc("misjudged", args=[name])[0] for name in FAMILIES}
    assert found == {name: [] for name in FAMILIES}
