"""Tests that need an engine of their own."""

import asyncio
import gc
import json
import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import httpx
import psutil
import pytest
import ray
import torch
from safetensors.torch import load_file, save_file

from omni_rollout import (
    EngineError,
    InputError,
    ReplayCheck,
    RolloutServer,
    UnavailableError,
    WeightSyncError,
    push_weights,
)
from omni_rollout.api.config import ServerConfig
from omni_rollout.cpu.heap import return_freed_memory
from omni_rollout.pipelines.families.qwen_image import QwenImage
from omni_rollout.server.blocking import BlockingServer
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tiny.shapes import TOY_MODEL
from omni_rollout.tiny.size import Size
from tests.deltas import flushes, nudged
from tests.e2e.senders import send_as_verl
from tests.e2e.support import (
    LONG,
    Counts,
    Remote,
    add_lora,
    assert_same_sample,
    disturb,
    request,
    start_and_step,
    submit_together,
    wait_until,
)

FLOAT32 = {"dtype": "float32", "enforce_eager": True}


@pytest.mark.parametrize(
    ("config", "model", "message"),
    [
        ({}, {"path": "/no/such/model"}, "model: there is no folder"),
        ({}, {"architecture": "UnknownPipeline"}, "no family runs 'UnknownPipeline'; the known ones are .*Flux"),
        ({"pipeline_model_parallel_size": 2}, {}, "pipeline_model_parallel_size: must be 1"),
        ({"engine_kwargs": {"vllm_omni": {"max_num_seq": 1}}}, {}, "did you mean 'max_num_seqs'"),
        ({"quantization": "fp8"}, {}, "^quantization: cannot be 'fp8'"),
        ({"engine_kwargs": {"vllm_omni": {"quantization": "fp8"}}}, {}, "vllm_omni.quantization: cannot be"),
        ({"engine_kwargs": {"vllm_omni": {"use_hsdp": True}}}, {}, "vllm_omni.use_hsdp: cannot be True"),
        ({"engine_kwargs": {"vllm_omni": {"ring_degree": 2}}}, {}, "vllm_omni.ring_degree: cannot be 2"),
        (
            {"tensor_model_parallel_size": 2, "engine_kwargs": {"omni_rollout": {"exact_batch": 4}}},
            {},
            "with exact_batch",
        ),
        ({"algo": {"noise_levl": 1}}, {}, "did you mean 'noise_level'"),
    ],
)
def test_a_bad_config_is_refused_at_the_launch(tiny_qwen, config, model, message):
    with pytest.raises(InputError, match=message), BlockingServer(config, {"path": tiny_qwen} | model):
        pass


@pytest.mark.parametrize(("dtype", "backend"), [("float32", "TORCH_SDPA"), ("bfloat16", "FLASH_ATTN")])
def test_float32_is_kept_from_flash_attention(tiny_qwen, dtype, backend):
    from omni_rollout.diffusion.launching.launch import engine_arguments

    config = ServerConfig.read({"dtype": dtype, "rollout_attn_backend": "FLASH_ATTN"}, {"path": tiny_qwen})
    assert engine_arguments(config, str(tiny_qwen), {}).diffusion_attention_config["default"]["backend"] == backend


def test_a_quantized_checkpoint_is_refused(tiny_qwen, tmp_path):
    config = shutil.copytree(tiny_qwen, tmp_path / "model") / "transformer/config.json"
    config.write_text(config.read_text().replace("{", '{"quantization_config": {"quant_method": "fp8"},', 1))
    with pytest.raises(InputError, match="model: is quantized"), BlockingServer({}, {"path": tmp_path / "model"}):
        pass


def test_generate_before_the_launch_is_refused(tiny_qwen):
    with pytest.raises(UnavailableError, match="call launch_server first"):
        asyncio.run(RolloutServer({}, {"path": tiny_qwen}).generate([1], {}, "a"))


def test_a_library_that_exits_fails_the_launch(tiny_qwen, monkeypatch):
    monkeypatch.setattr("omni_rollout.diffusion.engine.engine_arguments", lambda *_: sys.exit("no websockets"))
    with pytest.raises(EngineError, match=r"tried to exit .*no websockets"), BlockingServer({}, {"path": tiny_qwen}):
        pass


def test_neither_of_the_engines_loops_polls_every_millisecond(tiny_qwen, monkeypatch):
    from vllm_omni.engine.async_omni_engine import AsyncOmniEngine
    from vllm_omni.engine.stage_pool import StagePool

    polls = Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: polls.update([name]) or original(*args))

    with BlockingServer(FLOAT32, {"path": tiny_qwen}):
        began = time.monotonic()
        count(StagePool, "poll_diffusion_output")
        count(AsyncOmniEngine, "try_get_output_async")
        wait_until(lambda: len(polls) == 2 and min(polls.values()) > 20, seconds=60)
        assert max(polls.values()) <= 100 * (time.monotonic() - began)


def test_bfloat16_runs_and_replays(tiny_qwen):
    config = {"dtype": "bfloat16", "engine_kwargs": {"omni_rollout": {"pixel_dtype": "uint8"}}}
    with BlockingServer(config, {"path": tiny_qwen}) as server:
        sent = request(server)
        samples = server.generate_group(**sent, n=3).samples()
    check = ReplayCheck(tiny_qwen, dtype="bfloat16")
    assert all(check(sample, **sent).ok for sample in samples)
    fields = samples[0].extra_fields
    assert (fields["all_latents"].dtype, fields["prompt_embeds"].dtype) == (torch.float32, torch.bfloat16)
    assert samples[0].diffusion_output.dtype == torch.uint8
    disturb(check.transformer.parameters())
    assert not check(samples[0], **sent).ok


def test_an_adapter_on_a_dummy_load_takes_the_unsent_base_from_the_checkpoint(tiny_qwen, tmp_path):
    folder = shutil.copytree(tiny_qwen, tmp_path / "fp16")
    for file in folder.glob("*/*.safetensors"):
        file.rename(file.with_suffix(".fp16.safetensors"))
    check = ReplayCheck(folder)
    blocks = {name: tensor for name, tensor in check.transformer.state_dict().items() if "transformer_blocks" in name}
    disturb(blocks.values())
    with BlockingServer(FLOAT32 | {"load_format": "dummy_dtensor"}, {"path": folder}) as server:
        assert server.update_weights(blocks)["missing"] == 13
        add_lora(check.transformer)
        assert server.update_weights(check.transformer)["missing"] == 0
        sent = request(server)
        assert check(server.generate(**sent), **sent).cause is None


def test_a_lost_device_is_a_dead_engine_and_another_error_is_not(tiny_qwen, monkeypatch):
    def fail(*_):
        raise RuntimeError("an illegal memory access")

    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        monkeypatch.setattr("omni_rollout.pipelines.families.qwen_image.QwenImage.predict", fail)
        for lost in (False, True):
            if lost:
                monkeypatch.setattr(torch.get_device_module(), "synchronize", fail)
            with pytest.raises(EngineError, match="illegal memory access"):
                server.generate(**request(server))
            assert (server.errored(), server.get_status()["state"]) == (lost, "failed" if lost else "serving")
        monkeypatch.undo()


def test_a_pass_that_fails_is_halved_until_the_request_at_fault_stands_alone(tiny_qwen, monkeypatch):
    predict, sizes = QwenImage.predict, []

    def with_faults(family, transformer, latents, timesteps, batch, settings):
        sizes.append(len(latents))
        if len(latents) > 4:
            raise torch.OutOfMemoryError
        if batch["prompt_embeds"].shape[1] == fatal_length:
            raise ValueError("this prompt")
        return predict(family, transformer, latents, timesteps, batch, settings)

    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        *good, bad = [request(server, "a fox!" if seed == 7 else "a fox", None, seed=seed) for seed in range(8)]
        expected, fatal_length = [server.generate(**sent) for sent in good], len(bad["prompt_ids"]) - 34
        monkeypatch.setattr(QwenImage, "predict", with_faults)
        *futures, failing = submit_together(server, [*good, bad])
        for future, sample in zip(futures, expected, strict=True):
            assert_same_sample(future.result(), sample)
        with pytest.raises(EngineError, match="this prompt"):
            failing.result()
    assert max(sizes) > 4 >= max(sizes[-4:])


def test_a_fault_anywhere_in_a_request_is_its_own(tiny_qwen, monkeypatch):
    from omni_rollout.diffusion.loop import denoiser, worker_loop

    faults = [
        (
            QwenImage,
            "encode_batch",
            lambda family, prompts, _: any([*x.ids["prompt_ids"]] == bad["prompt_ids"] for x in prompts),
        ),
        (QwenImage, "sequence_length", lambda family, encoded, settings: settings.height == 112),
        (QwenImage, "transformer_at", lambda family, timestep: timestep in own_timesteps),
        (QwenImage, "guide", lambda family, conditional, negative, scale: scale == 7),
        (denoiser, "advance", lambda samples, *_: any(len(sample.plan.steps) == 7 for sample in samples)),
        (QwenImage, "decode", lambda family, latents, settings: settings.height == 112),
        (worker_loop, "collect", lambda run, *_: run.job.settings.seed == 7),
    ]
    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        good = [request(server, seed=seed) for seed in range(3)]
        bad = request(server, "a tree", seed=7, true_cfg_scale=7, num_inference_steps=7, height=112)
        expected = [server.generate(**sent) for sent in good]
        own_timesteps = server.generate(**bad).extra_fields["all_timesteps"].tolist()[1:2]
        server.reset_prefix_cache()
        for owner, name, is_at_fault in faults:

            def faulty(*arguments, sound=getattr(owner, name), is_at_fault=is_at_fault):  # noqa: B008
                return 1 / 0 if is_at_fault(*arguments) else sound(*arguments)

            with monkeypatch.context() as patch:
                patch.setattr(owner, name, faulty)
                failing, *futures = submit_together(server, [bad, *good])
                with pytest.raises(EngineError, match="ZeroDivisionError"):
                    failing.result()
                for future, sample in zip(futures, expected, strict=True):
                    assert_same_sample(future.result(), sample)


@pytest.mark.parametrize("copies_take_time", [False, True])
def test_the_oldest_requests_finish_first(tiny_qwen, monkeypatch, copies_take_time):
    """Where copies to the host take time, a result is handed over one step later."""
    monkeypatch.setattr(torch.cpu.Event, "query", lambda _: not copies_take_time)
    config = FLOAT32 | {"engine_kwargs": {"omni_rollout": {"max_batch_tokens": 128}}}
    with BlockingServer(config, {"path": tiny_qwen}) as server:
        requests = [request(server, "a", None, seed=seed, num_inference_steps=20) for seed in range(48)]
        futures, order = submit_together(server, requests), []
        for index, future in enumerate(futures):
            future.add_done_callback(lambda _, index=index: order.append(index))
        outputs = [future.result() for future in futures]
        assert max(order[:8]) < 16 and min(order[-8:]) > 31
        assert_same_sample(outputs[20], server.generate(**requests[20]))


def test_a_step_that_never_ends_is_a_dead_engine(tiny_qwen, monkeypatch):
    released = threading.Event()
    with BlockingServer(
        FLOAT32 | {"engine_kwargs": {"omni_rollout": {"stall_timeout": 3}}}, {"path": tiny_qwen}
    ) as server:
        monkeypatch.setattr(QwenImage, "predict", lambda family, transformer, latents, *_: released.wait() * latents)
        try:
            with pytest.raises(EngineError, match="stall_timeout"):
                server.generate(**request(server))
        finally:
            released.set()
        assert server.errored()


@pytest.mark.parametrize(("version", "steps_left"), [(1, 38), (2, 37)])
def test_an_aborted_output_of_each_format_version_still_resumes(version, steps_left):
    stored = pickle.loads((Path(__file__).parents[2] / "fixtures" / f"partial_v{version}_toy.pickle").read_bytes())
    sent, partial = stored["request"], stored["aborted"].partial
    with BlockingServer(FLOAT32, {"path": TOY_MODEL}) as server:
        resumed = server.generate(**sent, resume_from=partial)
        assert server.get_stats()["steps"] == 40 - partial.steps_done == steps_left
        assert_same_sample(resumed, server.generate(**sent))
        with pytest.raises(InputError, match="was made for another prompt"):
            server.generate(**sent | server.tokenize("a blue circle", " "), resume_from=partial)
    torch.testing.assert_close(resumed.diffusion_output[:, ::4, ::4], stored["whole"], atol=1e-3, rtol=0)


def test_the_trajectory_that_the_worker_stacks_is_the_one_that_the_caller_gets(tiny_qwen, monkeypatch):
    from omni_rollout.diffusion.loop import worker_loop

    results, collect = [], worker_loop.collect
    monkeypatch.setattr(worker_loop, "collect", lambda *arguments: results.append(collect(*arguments)) or results[-1])
    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        output = server.generate(**request(server))
    assert output.extra_fields["all_latents"].data_ptr() == results[0].fields["all_latents"].data_ptr()


def test_a_second_engine_and_a_sleep_with_no_room_are_errors_and_the_first_serves_on(tiny_qwen, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        expected = server.generate(**request(server))
        with pytest.raises(InputError, match="already runs a diffusion"), BlockingServer(FLOAT32, {"path": tiny_qwen}):
            pass
        with monkeypatch.context() as patch:
            patch.setattr(os, "posix_fallocate", full_disk)
            with pytest.raises(EngineError, match="/var/tmp has no room"):
                server.sleep()
        assert server.get_status()["state"] == "serving"
        assert_same_sample(server.generate(**request(server)), expected)
        server.sleep()


def test_a_partial_state_resumes_on_a_copy_of_its_checkpoint_and_on_no_other(tiny_qwen, tmp_path):
    copy, other = (shutil.copytree(tiny_qwen, tmp_path / name) for name in ("copy", "other"))
    [file] = other.glob("transformer/*.safetensors")
    save_file({name: tensor + 0.01 for name, tensor in load_file(file).items()}, file)
    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        sent = request(server, **LONG)
        running = start_and_step(server, sent)
        server.cancel()
    partial = pickle.loads(pickle.dumps(running.result().partial))
    with BlockingServer(FLOAT32, {"path": copy}) as server:
        assert_same_sample(server.generate(**sent, resume_from=partial), server.generate(**sent))
    with BlockingServer(FLOAT32, {"path": other}) as server, pytest.raises(InputError, match="for another model"):
        server.generate(**sent, resume_from=partial)


def test_a_replicas_own_ports_have_the_services_guard(tiny_qwen):
    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        for address in (server.get_server_address(), server.serve_metrics("127.0.0.1")):
            url = "http://{}:{}/metrics".format(*address)
            foreign = [{}, {"Origin": "http://site.example"}, {"Host": "site.example"}]
            assert [httpx.get(url, headers=headers).status_code for headers in foreign] == [200, 403, 403]
            assert httpx.post(url, json={"prompt_ids": [[]] * 2**19}).status_code == 413
            with socket.create_connection(address) as connection:
                connection.sendall(b"POST /metrics HTTP/1.1\r\nHost: localhost\r\nContent-Length: 629145600\r\n\r\n")
                assert connection.recv(12) == b"HTTP/1.1 413"


FAILING_LAUNCH = """
import gc, json, os, sys, psutil
from omni_rollout import EngineError
from omni_rollout.server.blocking import BlockingServer

if __name__ == "__main__":
    try:
        with BlockingServer({"dtype": "float32", "tensor_model_parallel_size": 2}, {"path": sys.argv[1]}):
            pass
    except EngineError as error:
        cause = str(error)
    gc.collect()
    ours = psutil.Process()
    children = [child.pid for child in ours.children() if "resource_tracker" not in str(child.cmdline())]
    sockets = [each.laddr for each in ours.net_connections("unix") if each.laddr]
    segments = [region.path for region in ours.memory_maps() if "/psm_" in region.path and os.path.exists(region.path)]
    print(json.dumps([cause, children + sockets + segments]))
"""


@pytest.mark.skipif(torch.accelerator.device_count() == 1, reason="two ranks need two accelerators, or none")
def test_a_failed_launch_of_two_ranks_names_the_workers_cause_and_leaves_nothing(tiny_qwen, tmp_path):
    [file] = shutil.copytree(tiny_qwen, tmp_path / "model").glob("transformer/*.safetensors")
    save_file({name: tensor for name, tensor in load_file(file).items() if name != "proj_out.bias"}, file)
    (program := tmp_path / "program.py").write_text(FAILING_LAUNCH)
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"TMPDIR": scratch}
        command = [sys.executable, program, tmp_path / "model"]
        ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
        files = [path for path in Path(scratch).rglob("*") if path.is_socket() or "omni-rollout" in path.name]
    cause, left = json.loads(ended.stdout.splitlines()[-1])
    assert re.search(r"a worker failed: .*proj_out\.bias", cause), ended.stderr
    assert (left, files, ended.returncode) == ([], [], 0)


def test_a_launch_does_not_take_a_job_scripts_port(tiny_qwen, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "29500")
    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        assert server.collective_rpc("engine_settings", args=["master_port"])[0]["master_port"] != 29500
    assert os.environ["MASTER_PORT"] == "29500"


@pytest.mark.parametrize("trainer_starts", ["before", "after"])
def test_a_trainer_in_the_same_process_has_its_own_process_groups(tiny_qwen, monkeypatch, trainer_starts):
    dist = torch.distributed

    def start_trainer():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        return dist.new_group()

    monkeypatch.setenv("RANK", "3")
    monkeypatch.delenv("MASTER_PORT", raising=False)
    group = start_trainer() if trainer_starts == "before" else None
    try:
        with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
            group = group or start_trainer()
            assert server.generate(**request(server)).stop_reason == "completed"
        # Other ranks of a trainer count their groups from the same number, and look them up by it.
        assert group.group_name == "1"
        assert dist.distributed_c10d._resolve_process_group("1") is group
        dist.barrier(group)
        assert (os.environ["RANK"], os.environ.get("MASTER_PORT")) == ("3", None)
    finally:
        dist.destroy_process_group()


def test_a_shutdown_leaves_no_weights_in_the_process(tiny_qwen):
    def engine_modules():
        gc.collect()
        return [each for each in gc.get_objects() if type(each).__name__ in ("QwenEmbedRope", "LogProbPipeline")]

    before = len(engine_modules())
    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as server:
        server.generate(**request(server))
        assert len(engine_modules()) >= before + 2
    assert len(engine_modules()) <= before


def test_each_sync_and_phase_is_logged_and_the_trainers_profiler_is_followed(tiny_qwen, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("omni_rollout.server.supervisor.REPORT_SECONDS", 0.05)
    caplog.set_level("INFO", "omni_rollout.server.figures")
    config = FLOAT32 | {"disable_log_stats": False, "profiler": {"enable": True, "save_path": str(tmp_path)}}
    with BlockingServer(config, {"path": tiny_qwen}) as server:
        server.update_weights(tiny_qwen, version=7)
        assert re.search(r"replica 0 sync: full, version 7, 77 tensors, 0.4 MiB in .* 0 missing", caplog.text)
        server.generate_group(**request(server, max_sequence_length=6, truncate_prompt=True, **LONG), n=3)
        wait_until(lambda: "rollout:" in caplog.text, 60)
        assert re.search(
            r"rollout: 3 samples in .*, version 7, mean batch [3-6].\d, 3 truncated, 0 aborted", caplog.text
        )
        assert re.search(r"so far: .* 3 running, 0 waiting", caplog.text)

        host, port = server.serve_metrics("127.0.0.1")
        for address in (server.get_server_address(), (host, port)):
            metrics = httpx.get("http://{}:{}/metrics".format(*address)).text
            for line in ("completed_total 3.0", "policy_version 7.0", 'state{state="serving"} 1.0'):
                assert f"\nomni_rollout_replica_{line}\n" in metrics
        assert httpx.get(f"http://{host}:{port}/v1/models").status_code == 404

        server.start_profile(role="e2e")
        assert [Path(trace).parent for trace in server.stop_profile()] == [tmp_path]


def test_nan_weights_are_an_error(tiny_qwen, tmp_path):
    broken = shutil.copytree(tiny_qwen, tmp_path / "broken")
    [file] = broken.glob("transformer/*.safetensors")
    weights = load_file(file)
    save_file(weights | {"proj_out.bias": weights["proj_out.bias"] * torch.nan}, file)
    with BlockingServer(FLOAT32, {"path": broken}) as server:
        for _ in range(2):
            with pytest.raises(EngineError, match="latents hold NaN"):
                server.generate(**request(server, negative=None))


def test_a_pass_is_capped_by_its_tokens_and_sleep_frees_the_weights(tmp_path):
    folder = build_tiny_model("qwen-image", tmp_path / "wide", Size(layers=2, heads=8, head_width=64))
    size = sum(file.stat().st_size for file in folder.glob("transformer/*.safetensors"))
    config = FLOAT32 | {"engine_kwargs": {"omni_rollout": {"max_batch_tokens": 100}}}

    def memory():
        return psutil.Process().memory_info().rss

    with BlockingServer(config, {"path": folder}) as server:
        counts = Counts(server)
        server.generate_group(**request(server, "a", None, num_inference_steps=2), n=12)
        assert 1 < counts["largest_batch"] <= 100 // 16
        if not torch.accelerator.is_available():
            # The process also holds other tests' garbage, and freed memory that waking could reuse unseen.
            gc.collect()
            return_freed_memory()
            awake = memory()
            server.sleep()
            freed = awake - memory()
            server.wake_up()
            print(f"sleep freed {freed / 2**20:.0f} MiB of weights of {size / 2**20:.0f} MiB")
            assert freed > 0.9 * size


@pytest.mark.skipif(torch.accelerator.device_count() == 1, reason="two ranks need two accelerators, or none")
def test_two_ranks_from_a_dummy_load_to_a_workers_death(ray_cluster, tiny_qwen):
    extension = {"vllm_omni": {"worker_extension_cls": "tests.e2e.diffusion.faulty_rank.FaultyExtension"}}
    config = FLOAT32 | {"tensor_model_parallel_size": 2, "load_format": "dummy", "engine_kwargs": extension}
    server = Remote.launch(config, tiny_qwen, gpus=2)
    check, sent = ReplayCheck(tiny_qwen), request(server)
    with pytest.raises(UnavailableError, match="no weights have been synced"):
        server.generate(**sent)
    server.collective_rpc("store_wrongly_once", args=(1,))
    sharded = "transformer_blocks.0.attn.to_k.weight"
    with pytest.raises(WeightSyncError, match=r"to_k.weight arrived whole, .* stored other values for it \(on rank 1"):
        push_weights(server.handle, {sharded: check.transformer.get_parameter(sharded)})
    report = push_weights(server.handle, check.transformer, bucket_bytes=2**16)
    assert (report["buckets"] > 2, report["unchecked"]) == (True, 0)
    output = server.generate(**sent)
    assert output.extra_fields["weights_fingerprint"] == report["fingerprint"]
    assert check(output, **sent).cause is None
    for tensor in filter(torch.is_tensor, [output.diffusion_output, *output.extra_fields.values()]):
        assert (tensor.untyped_storage().nbytes(), tensor.is_inference()) == (tensor.nbytes, False)

    whole = {name: tensor.clone() for name, tensor in check.transformer.state_dict().items()}
    changed, damaged = nudged(whole, 0), flushes(whole, nudged(whole, 0), size=40)
    damaged["__values__#0"][0] += 1
    send_as_verl(server, [flushes(changed, size=40)] * 2)
    report = send_as_verl(server, [flushes(whole, changed, size=40)] * 2)
    assert report["fingerprint"] == output.extra_fields["weights_fingerprint"]
    with pytest.raises(WeightSyncError, match="delta"):
        send_as_verl(server, [flushes(changed, whole, size=40), damaged])
    assert_same_sample(server.generate(**sent), output)

    for method, rank in (("encode_batch", 0), ("guide", 1), ("decode", 0), ("decode", 1)):
        server.collective_rpc("fail_in_family", args=(method, rank))
        with pytest.raises(EngineError, match=f"{method} failed"):
            server.generate_group(**request(server, f"a {method}"), n=2)
        server.collective_rpc("fail_in_family", args=(method, None))
        assert_same_sample(server.generate(**sent), output)

    long = request(server, **LONG)
    running = start_and_step(server, long)
    server.cancel()
    server.resume()
    with BlockingServer(FLOAT32, {"path": tiny_qwen}) as another:
        assert_same_sample(another.generate(**long, resume_from=running.result().partial), another.generate(**long))

    for seed in range(2):
        add_lora(check.transformer, seed)
        assert not check(server.generate(**sent), **sent).ok
        assert push_weights(server.handle, check.transformer, bucket_bytes=2**12)["buckets"] > 2
        server.sleep()
        server.wake_up()
        assert check(server.generate(**sent), **sent).cause is None

    workers = [psutil.Process(pid) for pid in server.collective_rpc("ping")]
    segments = {region.path for each in workers for region in each.memory_maps() if region.path.startswith("/dev/shm/")}
    assert any(map(os.path.exists, segments))
    family = psutil.Process(ray.get(server.handle.__ray_call__.remote(lambda _: os.getpid()))).children(recursive=True)
    # Python's own helper lives as long as the actor.
    engines = [process for process in family if "resource_tracker" not in str(process.cmdline())]
    running = start_and_step(server, request(server, num_inference_steps=1000, sde_window_size=2))
    server.collective_rpc("run_out_of_memory_once", args=(1,))
    with pytest.raises(EngineError):
        running.result(timeout=60)
    with pytest.raises(EngineError):
        push_weights(server.handle, check.transformer)
    wait_until(server.errored, seconds=10)
    assert isinstance(server.dead_error(), EngineError)

    server.shutdown()
    assert not psutil.wait_procs(engines, 10)[1]
    assert not list(filter(os.path.exists, segments))
    ray.kill(server.handle)
