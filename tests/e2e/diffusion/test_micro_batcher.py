"""Exact mode's passes stay full, however a step's samples arrive."""

import random
import re
import time

import pytest

from omni_rollout.bench import cluster
from omni_rollout.server.blocking import BlockingServer
from tests.e2e.support import Counts, request

ROWS = 4
SAMPLING = {"num_inference_steps": 8, "sde_window_size": 2, "sde_window_range": (0, 5), "output_type": "latent"}
TEXTS = ("a fox", "a red fox", "two boats on a lake")


@pytest.fixture(scope="module")
def server(tiny_qwen):
    """With room for fewer samples than a pass has rows, by count and by size."""
    options = {"omni_rollout": {"exact_batch": ROWS, "max_batch_tokens": 8}, "vllm_omni": {"max_num_seqs": 2}}
    config = {"dtype": "float32", "n": ROWS, "engine_kwargs": options}
    config["val_kwargs"] = {"pipeline": {"height": 64, "width": 64}, "seed": 42}
    with BlockingServer(config, {"path": tiny_qwen}) as server:
        yield server


def test_mixed_groups_that_trickle_in_need_no_filler_and_the_log_says_so(server, caplog):
    caplog.set_level("INFO", "omni_rollout.server.figures")
    requests = [request(server, text, **SAMPLING, seed=seed, global_steps=5) for text in TEXTS for seed in range(ROWS)]
    random.Random(0).shuffle(requests)
    counts, futures = Counts(server), []
    for each in requests:
        futures.append(server.submit("generate", **each))
        time.sleep(0.01)
    assert len({future.result().extra_fields["all_timesteps"][0].item() for future in futures}) > 1
    assert (counts["filler_rows"], counts["exact_passes"]) == (0, len(TEXTS) * 2 * 2)

    server.generate(**request(server, **SAMPLING, seed=42, logprobs=False, noise_level=0))
    assert re.search(r"rollout: 12 samples .* step 5, 3 prompts, 0 filler rows\n", caplog.text)
    assert re.search(r"validation: 1 samples .* step 5, 1 prompts, 0 filler rows\n", caplog.text)


def test_a_sample_whose_company_never_comes_is_filled(server):
    counts = Counts(server)
    assert server.generate(**request(server, **SAMPLING)).stop_reason == "completed"
    assert counts["filler_rows"] == (ROWS - 1) * 2 * 2


def test_a_cohort_that_loses_a_sample_at_the_gate_still_ends(server):
    requests = [request(server, **SAMPLING, seed=seed) for seed in range(ROWS)]
    server.abort_all_requests()
    futures = [server.submit("generate", **each) for each in requests]
    server.abort_request(requests[1]["request_id"])
    server.resume()
    assert [future.result().stop_reason for future in futures] == ["completed", "aborted", "completed", "completed"]


def test_on_32_replicas_a_step_costs_what_it_does_on_one(tiny_qwen):
    rows = {(row["mode"], row["balancer"]): row for row in cluster.measure(str(tiny_qwen), 1, [32])["rows"]}
    assert [rows[mode, "ours"]["over one replica's"] for mode in cluster.MODES] == [1, 1, 1]
    assert (rows["exact_batch=16", "ours"]["rows a sample"], rows["default", "ours"]["encodes"]) == (20, 64)
    assert rows["exact_batch=16", "verl's"]["rows a sample"] > 40


def test_many_prompts_on_a_replica_fill_their_passes_as_one_prompt_does(tiny_qwen, monkeypatch):
    monkeypatch.setattr(cluster, "MODES", {"default": {}})
    eight_prompts, scattered, one_prompt, _ = (
        x["rows a pass"] for x in cluster.measure(str(tiny_qwen), 1, [4, 32])["rows"]
    )
    assert eight_prompts == pytest.approx(one_prompt)
    assert one_prompt > 5.7
    # In the order of their arrival, they would have under 3.
    assert scattered > 3.5
