"""`omni-rollout serve` as a process of its own, on a tiny token model. The last test ends it."""

import base64
import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest
import safetensors.torch
from PIL import Image

from omni_rollout import InputError, RolloutClient
from omni_rollout.tiny.build import build_tiny_model
from omni_rollout.tokens.replay import TokenReplayCheck
from tests.sounds import encoded, sound

KEY = "a key"
GREEDY = {"temperature": 0, "max_tokens": 96, "ignore_eos": True, "logprobs": True}
CONFIG = ["dtype=float32", "engine_kwargs.vllm_omni.output_mode=ar", "engine_kwargs.vllm_omni.max_model_len=512"]
CONFIG += ["enforce_eager=true", "gpu_memory_utilization=0.1", "rollout.enable_rollout_routing_replay=true"]


@contextlib.contextmanager
def serve(model, *arguments):
    command = [sys.executable, "-m", "omni_rollout", "serve", "--model", model, "--port", "0", *arguments, *CONFIG]
    environment = os.environ | {"OMNI_ROLLOUT_API_KEY": KEY}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            process.terminate()


@functools.cache
def url_of(process):
    return next(line.split()[-1] for line in process.stdout if line.startswith("Serving on http://127.0.0.1:"))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_tiny_model("qwen-omni", tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def processes(model):
    with serve(model, "--weights-dir", model) as engine, serve(model, "--render-only") as renderer:
        yield engine, renderer


@pytest.fixture(scope="module")
def url(processes):
    return url_of(processes[0])


@pytest.fixture(scope="module")
def client(url):
    with RolloutClient(url, KEY) as client:
        yield client


def generated_tokens(url):
    text = httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {KEY}"}, timeout=60).text
    lines = [line for line in text.splitlines() if line.startswith("omni_rollout_engine_generated_tokens")]
    return float(lines[0].split()[1]) if lines else 0


def start_writing(client, url, request, threads):
    before = generated_tokens(url)
    writing = threads.submit(client.generate, [request])
    while generated_tokens(url) < before + 2:
        assert not writing.done(), writing.result()
        time.sleep(0.01)
    return writing


def test_a_token_group_with_an_image_equals_its_samples_alone(client):
    prompt = client.tokenize("What is this?", image_data=[Image.new("RGB", (56, 56), "red")])
    settings = {"max_tokens": 6, "ignore_eos": True, "logprobs": True}
    [group] = client.generate_groups([prompt | {"sampling_params": settings | {"seed": 5}, "n": 2}])
    [alone] = client.generate([prompt | {"sampling_params": settings | {"seed": 6}}])
    assert group[0].token_ids != group[1].token_ids == alone.token_ids
    assert group[1].log_probs == pytest.approx(alone.log_probs, abs=1e-4)


def test_cancelled_tokens_continue_under_new_weights(client, url, model):
    request = client.tokenize("Count to ten") | {"sampling_params": GREEDY}
    [whole] = client.generate([request])
    with ThreadPoolExecutor() as threads:
        writing = start_writing(client, url, request, threads)
        client.cancel()
        try:
            # The same values, so that only the version changes.
            client.update_weights(safetensors.torch.load_file(model / "model.safetensors"))
        finally:
            client.resume()
        [continued] = writing.result()
    assert continued.token_ids == whole.token_ids
    assert [span["policy_version"] for span in continued.extra_fields["policy_spans"]] == [0, 1]


def test_a_rendered_request_gives_the_same_tokens(client, processes):
    route = f"{url_of(processes[1])}/v1/chat/completions/render"
    body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 6, "seed": 3}
    assert httpx.post(route, json=body).status_code == 401
    rendered = httpx.post(route, json=body, headers={"Authorization": f"Bearer {KEY}"}, timeout=60).json()
    direct = client.tokenize("Hello") | {"sampling_params": {"max_tokens": 6, "seed": 3}}
    first, second = client.generate([{"prompt_ids": rendered}, direct])
    assert first.token_ids == second.token_ids


def test_sound_goes_in_as_a_file_a_waveform_or_a_rendered_chat_and_experts_come_back(client, processes, model):
    file = encoded(sound(30_000), 22_050, "FLAC")
    clip = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file).decode(), "format": "flac"}}
    body = {"messages": [{"role": "user", "content": [clip, {"type": "text", "text": "Who?"}]}]}
    route, headers = f"{url_of(processes[1])}/v1/chat/completions/render", {"Authorization": f"Bearer {KEY}"}
    rendered = httpx.post(route, json=body, headers=headers, timeout=60).json()
    prompt = client.tokenize("Who?", audio_data=[file])
    [(waveform, rate)] = prompt["audio_data"]
    forms = [prompt | {"audio_data": audio} for audio in (prompt["audio_data"], [file], [[waveform.tolist(), rate]])]
    settings = {"sampling_params": GREEDY | {"max_tokens": 6}}
    check = TokenReplayCheck(model)
    for output in client.generate([request | settings for request in (*forms, {"prompt_ids": rendered})]):
        assert output.routed_experts.shape == (len(rendered["token_ids"]) + 5, 2, 2)
        assert check(output, **prompt).cause is None


def test_no_url_in_a_request_is_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        picture = f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png"
        with pytest.raises(InputError, match="is not fetched"):
            client.tokenize([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": picture}}]}])
        with pytest.raises(InputError, match="image_data"):
            client.generate([client.tokenize("Hello") | {"image_data": [picture]}])
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_lone_surrogate_is_a_bad_request(url):
    headers = {"Authorization": f"Bearer {KEY}"}
    response = httpx.post(f"{url}/v1/tokenize", content=rb'{"prompt": "a \ud800"}', headers=headers, timeout=60)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")


def test_no_port_answers_without_the_key(url, processes):
    family = [(service := psutil.Process(processes[0].pid)), *service.children(recursive=True)]
    ports = {
        found.laddr.port: process.name()
        for process in family
        for found in process.net_connections("tcp")
        if found.status == psutil.CONN_LISTEN
    }
    answers = []
    for port in ports:
        with contextlib.suppress(httpx.TransportError):
            answers.append(httpx.get(f"http://127.0.0.1:{port}/v1/models", timeout=0.5).status_code)
    assert answers.count(401) >= 2, "the service's port and the replica's"
    assert 200 not in answers

    [gcs] = [port for port, name in ports.items() if name == "gcs_server"]
    with grpc.insecure_channel(f"127.0.0.1:{gcs}") as channel, pytest.raises(grpc.RpcError) as refusal:
        channel.unary_unary("/ray.rpc.NodeInfoGcsService/GetClusterId")(b"", timeout=10)
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_sigterm_drains_and_leaves_no_process(client, url, processes):
    children = psutil.Process(processes[0].pid).children(recursive=True)
    with ThreadPoolExecutor() as threads:
        writing = start_writing(client, url, client.tokenize("Count to ten") | {"sampling_params": GREEDY}, threads)
        processes[0].send_signal(signal.SIGTERM)
        assert len(writing.result()[0].token_ids) == GREEDY["max_tokens"]
    assert processes[0].wait(120) == 0
    _, alive = psutil.wait_procs(children, timeout=20)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
