import copy

import pytest
import torch
from diffusers import QwenImagePipeline
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import save_file

from omni_rollout import InputError, ReplayCheck, UnavailableError, WeightSyncError, push_weights
from omni_rollout.weights.transports import shared_memory
from tests.e2e.senders import leftovers, ready_sender
from tests.e2e.support import LONG, Counts, add_lora, disturb, generate_together, request, start_and_step, wait_until


def assert_serves(server, new, old):
    sent = request(server)
    output = server.generate(**sent)
    assert new(output, **sent).cause is None
    assert old(output, **sent).cause.startswith("weights")
    return output


@pytest.fixture
def original(checkpoint, dtype):
    return ReplayCheck(checkpoint, dtype=dtype)


def test_a_full_sync_proves_itself(server, check, original, checkpoint):
    before = push_weights(server.handle, checkpoint)
    disturb(check.transformer.parameters())
    weights = check.transformer.state_dict()
    size = sum(tensor.nbytes for tensor in weights.values())
    report = push_weights(server.handle, weights, bucket_bytes=size // 4)
    assert (report["kind"], report["tensors"], report["bytes"], report["missing"]) == ("full", len(weights), size, 0)
    assert report["buckets"] > 3
    assert report["fingerprint"] != before["fingerprint"]
    output = assert_serves(server, check, original)
    assert output.policy_version == before["policy_version"] + 1
    assert (output.extra_fields["weights_fingerprint"], report["unchecked"]) == (report["fingerprint"], 0)
    assert push_weights(server.handle, checkpoint)["fingerprint"] == before["fingerprint"]


def test_an_adapter_in_three_buckets_arrives_whole(server, check, original):
    add_lora(check.transformer)
    size = sum(tensor.nbytes for tensor in get_peft_model_state_dict(check.transformer).values())
    assert push_weights(server.handle, check.transformer, bucket_bytes=int(size / 2.5))["buckets"] == 3
    assert_serves(server, check, original)


def test_full_and_lora_updates_come_in_any_order(server, check, original):
    add_lora(check.transformer)
    push_weights(server.handle, check.transformer)
    base = {name: weight for name, weight in check.transformer.named_parameters() if "lora_" not in name}
    disturb(base.values())
    push_weights(server.handle, base)
    assert_serves(server, check, original)
    add_lora(check.transformer, seed=1)
    push_weights(server.handle, check.transformer)
    assert_serves(server, check, original)
    server.remove_lora()
    check.transformer.disable_adapters()
    assert_serves(server, check, original)


def test_weights_come_from_safetensors_files(server, check, original, tmp_path):
    disturb(check.transformer.parameters())
    save_file(check.transformer.state_dict(), tmp_path / "full.safetensors")
    push_weights(server.handle, tmp_path / "full.safetensors")
    add_lora(check.transformer)
    check.transformer.save_lora_adapter(tmp_path / "adapter")
    assert push_weights(server.handle, tmp_path / "adapter")["kind"] == "lora"
    assert_serves(server, check, original)


def test_sixteen_lora_requests_run_as_a_batch(server, check):
    add_lora(check.transformer)
    push_weights(server.handle, check.transformer)
    counts = Counts(server)
    generate_together(server, [request(server, negative=None, seed=seed, num_inference_steps=20) for seed in range(16)])
    assert counts["forward_rows"] / counts["forward_passes"] > 8


LORA = {"r": 2, "lora_alpha": 2}
MISSING_LAYER = {f"transformer_blocks.0.attn.to_x.lora_{side}.weight": torch.ones(2, 2) for side in "AB"}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"img_inn.bias": torch.zeros(3)}, {}, r"no tensor transformer.img_inn.bias.*img_in\.bias"),
        ({"proj_out.bias": torch.zeros(3)}, {}, r"proj_out.bias has shape \(3,\)"),
        ({"proj_out.bias": torch.full((64,), torch.nan)}, {}, "proj_out.bias holds NaN"),
        ({}, {"version": "step-7"}, "version: "),
        ({}, {"component": "transformer_2"}, "component: must be one of"),
        (MISSING_LAYER, {"peft_config": LORA}, "no linear layer for .*transformer_blocks.0.attn.to_x"),
    ],
)
def test_a_refused_update_leaves_the_server_serving(server, check, original, change, options, message):
    disturb(check.transformer.parameters())
    weights = change if "peft_config" in options else check.transformer.state_dict() | change
    version = server.get_status()["policy_version"]
    with pytest.raises((WeightSyncError, InputError), match=message):
        push_weights(server.handle, weights, **options, bucket_bytes=1)
    assert assert_serves(server, original, check).policy_version == version


def test_after_half_an_update_nothing_is_served_until_a_good_one(server, check, monkeypatch):
    fills, weights = iter([shared_memory.fill] * 3), check.transformer.state_dict()
    with monkeypatch.context() as patch, pytest.raises(StopIteration):
        patch.setattr(shared_memory, "fill", lambda *arguments: next(fills)(*arguments))
        push_weights(server.handle, weights, bucket_bytes=1)
    wait_until(lambda: server.get_status()["state"] == "failed", 10)
    sent = request(server)
    with pytest.raises(UnavailableError, match="until a good weight update"):
        server.generate(**sent)
    push_weights(server.handle, weights)
    assert check(server.generate(**sent), **sent).ok


def test_a_sender_that_is_killed_while_samples_drain_costs_nothing(server, checkpoint):
    before, version = leftovers(), server.get_status()["policy_version"]
    with ready_sender(server.handle, checkpoint) as (sender, go):
        running = start_and_step(server, request(server, num_inference_steps=1000, sde_window_size=2, height=256))
        go()
        wait_until(lambda: server.get_status()["state"] == "updating", 60)
        sender.kill()
    wait_until(lambda: server.get_status()["state"] == "serving", 10)
    assert (running.done(), server.generate(**request(server)).policy_version) == (False, version)
    assert leftovers() <= before
    server.cancel()


def test_what_samples_is_what_the_module_computes(server, check, original):
    pattern = {"^transformer_blocks.0.attn.to_q": 32}
    config = LoraConfig(r=4, target_modules=["to_q", "to_v"], alpha_pattern=pattern, init_lora_weights=False)
    module = check.transformer
    module.add_adapter(config)
    push_weights(server.handle, get_peft_model_state_dict(module), config)
    assert_serves(server, check, original)
    module.add_adapter(LoraConfig(r=2, target_modules=["to_v", "to_k"], init_lora_weights=False), "style")
    for change in (
        lambda: module.set_adapters("default", 0.5),
        lambda: module.set_adapters(["default", "style"], [0.5, 2.0]),
        module.fuse_lora,
        module.unfuse_lora,
    ):
        change()
        push_weights(server.handle, torch.compile(module))
        assert_serves(server, check, original)


def spelt(adapter, spelling):
    if spelling == "diffusers":
        return {f"transformer.{name}": tensor for name, tensor in adapter.items()}
    if spelling == "comfy":
        return {f"diffusion_model.{name}": tensor for name, tensor in adapter.items()}
    tensors = {}
    for name, tensor in adapter.items():
        layer, _, side = name.partition(".lora_")
        layer = f"lora_unet_{layer.replace('.', '_')}" if spelling == "kohya" else f"diffusion_model.{layer}"
        tensors[f"{layer}.lora_{'down' if side[0] == 'A' else 'up'}.weight"] = tensor
        tensors[f"{layer}.alpha"] = torch.tensor(12.0)
    return tensors


@pytest.mark.parametrize("spelling", ["diffusers", "comfy", "comfy with alphas", "kohya"])
def test_a_downloaded_adapter_loads_as_it_does_in_diffusers(server, check, original, spelling, tmp_path):
    add_lora(trained := copy.deepcopy(check.transformer))
    save_file(spelt(get_peft_model_state_dict(trained), spelling), tmp_path / "style.safetensors")
    QwenImagePipeline(None, None, None, None, check.transformer).load_lora_weights(tmp_path / "style.safetensors")
    push_weights(server.handle, tmp_path / "style.safetensors")
    assert_serves(server, check, original)


def test_a_sync_during_a_batch_loses_nothing(server, check, original):
    sent = request(server, **LONG)
    version = server.get_status()["policy_version"]
    disturb(check.transformer.parameters())
    running = start_and_step(server, sent)
    push_weights(server.handle, check.transformer)
    output = running.result()
    assert set(output.extra_fields["step_policy_versions"].tolist()) == {version}
    assert original(output, **sent).ok
    assert assert_serves(server, check, original).policy_version == version + 1
