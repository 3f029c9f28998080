import pytest
import torch
from peft import get_peft_model_state_dict
from safetensors.torch import save_file

from omni_rollout import ReplayCheck, UnavailableError, WeightSyncError, push_weights
from tests.e2e.support import LONG, Counts, add_lora, disturb, generate_together, request, start_and_step


def assert_serves(server, new, old):
    sent = request(server)
    output = server.generate(**sent)
    assert new(output, **sent).cause is None
    assert old(output, **sent).cause.startswith("prediction")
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
    assert assert_serves(server, check, original).policy_version == before["policy_version"] + 1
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
    ("change", "peft_config", "message"),
    [
        (lambda weights: {"img_inn.bias": weights["img_in.bias"], **weights}, None, "no tensor img_inn.bias"),
        (lambda weights: weights | {"img_in.bias": torch.zeros(3)}, None, r"img_in.bias has shape \(3,\)"),
        (lambda weights: weights | {"img_in.bias": weights["img_in.bias"] * torch.nan}, None, "img_in.bias holds NaN"),
        (lambda weights: MISSING_LAYER, LORA, "no linear layer for transformer_blocks.0.attn.to_x"),
    ],
)
def test_after_a_failed_update_nothing_is_served_until_a_good_one(server, check, change, peft_config, message):
    weights = check.transformer.state_dict()
    with pytest.raises(WeightSyncError, match=message):
        push_weights(server.handle, change(weights), peft_config, bucket_bytes=1)
    assert server.get_status()["state"] == "failed"
    sent = request(server)
    with pytest.raises(UnavailableError, match="until a good weight update"):
        server.generate(**sent)
    push_weights(server.handle, weights)
    assert check(server.generate(**sent), **sent).ok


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
