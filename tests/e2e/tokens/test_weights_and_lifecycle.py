"""Weight sync, sleep and health of a token engine. The last test ends the shared engine, so this file runs last."""

import copy
import os
import signal
from pathlib import Path

import peft
import pytest
import ray
import torch

from omni_rollout import EngineError, UnavailableError, WeightSyncError, push_weights
from omni_rollout.tokens.replay import TokenReplayCheck
from tests.e2e.tokens.support import (
    LONG,
    SAMPLED,
)


def test_a_full_update_resets_the_prefix_and_encoder_caches(token_server, token_replay, token_model, token_prompts):
    prompt = token_prompts["image"] | {"prompt_ids": token_prompts["image"]["prompt_ids"] + [9] * 80}
    before, hits = token_server.write(prompt), token_server.get_stats()["cached_prompt_tokens"]
    token_server.write(prompt)
    assert token_server.get_stats()["cached_prompt_tokens"] > hits
    torch.manual_seed(0)
    trained = copy.deepcopy(token_replay.policy)
    for parameter in trained.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    report = push_weights(token_server.handle, trained, bucket_bytes=2**17)
    after = token_server.write(prompt)
    assert report["unchecked"] == 0
    assert report["buckets"] > 1 and after.policy_version == before.policy_version + 1
    assert TokenReplayCheck(token_model, policy=trained)(after, **prompt).ok and not token_replay(after, **prompt).ok

    with pytest.raises(WeightSyncError, match=r"no tensor model\.nothing"):
        token_server.update_weights({"model.nothing": torch.zeros(1)})
    assert token_server.write(prompt).token_ids == after.token_ids
    # A checkpoint's files have older names than the module's.
    token_server.update_weights(str(token_model))
    assert token_server.write(prompt).token_ids == before.token_ids


def test_a_lora_on_every_linear_layer_replays_under_peft(token_server, token_replay, token_model, token_prompts):
    before = token_server.write(token_prompts["image"])
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(copy.deepcopy(token_replay.policy), config)
    assert push_weights(token_server.handle, adapted)["kind"] == "lora"
    after = token_server.write(token_prompts["image"])
    assert TokenReplayCheck(token_model, policy=adapted)(after, **token_prompts["image"]).ok
    assert not token_replay(after, **token_prompts["image"]).ok
    token_server.remove_lora()
    assert token_server.write(token_prompts["image"]).token_ids == before.token_ids


def test_sleep_and_a_colocated_step(token_server, token_model, token_prompts):
    before = token_server.write(token_prompts["image"])
    token_server.sleep()
    token_server.wake_up(["weights"])
    with pytest.raises(UnavailableError, match="asleep"):
        token_server.write(token_prompts["image"])
    token_server.wake_up(["kv_cache"])
    assert token_server.write(token_prompts["image"]).token_ids == before.token_ids
    token_server.sleep()
    token_server.update_weights(str(token_model))
    token_server.wake_up()
    assert token_server.write(token_prompts["image"]).token_ids == before.token_ids


def test_one_abort_leaves_the_other_request(token_server, token_prompts):
    settings = SAMPLED | {"max_tokens": LONG}
    kept = token_server.start(token_prompts["image"], **settings)
    stream = token_server.handle.generate_stream.remote(
        **token_prompts["text"], sampling_params=settings, request_id="one"
    )
    next(stream)
    assert token_server.abort_request("one")["aborted"]
    assert ray.get(list(stream)[-1]).output.stop_reason == "aborted"
    assert len(ray.get(kept).token_ids) == LONG


def test_profiling(token_server, token_prompts, tmp_path):
    token_server.start_profile(str(tmp_path))
    token_server.write(token_prompts["text"], max_tokens=2)
    (trace,) = token_server.stop_profile()
    assert "aten::linear" in Path(trace).read_text()


def test_overflowing_logits_raise(token_server, token_replay, token_model, token_prompts):
    head = token_replay.policy.lm_head.weight
    token_server.update_weights({"lm_head.weight": torch.full_like(head, 3e38)})
    with pytest.raises(EngineError, match="not finite"):
        token_server.write(token_prompts["text"])
    token_server.update_weights(str(token_model))
    assert token_replay(token_server.write(token_prompts["text"]), **token_prompts["text"]).ok


def test_the_engines_death_reaches_the_caller(token_server, token_prompts):
    (worker,) = token_server.collective_rpc("ping")
    stream = token_server.handle.generate_stream.remote([1], SAMPLED | {"max_tokens": 1000}, "doomed")
    next(stream)
    os.kill(worker, signal.SIGKILL)
    with pytest.raises(EngineError):
        ray.get(list(stream))
    with pytest.raises(EngineError, match="died"):
        token_server.check_health()
