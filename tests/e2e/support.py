"""What the end-to-end tests share."""

import time
import uuid

import ray
import torch
from peft import LoraConfig

from omni_rollout import RolloutServer
from omni_rollout.server.actor import MAX_CONCURRENCY

SMALL = {"height": 64, "width": 64, "num_inference_steps": 6, "true_cfg_scale": 3.0, "logprobs": True, "seed": 1}
LONG = {"num_inference_steps": 120, "sde_window_size": 100, "sde_window_range": (0, 100)}
"""Enough steps to be interrupted in, nearly all of them recorded."""
LORA_TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "to_add_out", "img_mlp.net.0.proj", "img_mlp.net.2"]


class Remote:
    """An actor whose methods block, with `submit` for those that should not."""

    def __init__(self, handle):
        self.handle = handle

    @classmethod
    def launch(cls, config, checkpoint, gpus=0.1):
        actor = ray.remote(RolloutServer).options(
            num_gpus=gpus if ray.cluster_resources().get("GPU") else 0, max_concurrency=MAX_CONCURRENCY
        )
        server = cls(actor.remote(config=config, model_config={"path": checkpoint}))
        server.launch_server()
        return server

    def submit(self, method, *args, **kwargs):
        return getattr(self.handle, method).remote(*args, **kwargs).future()

    def __getattr__(self, method):
        return lambda *args, **kwargs: self.submit(method, *args, **kwargs).result()


def request(server, prompt="a red fox", negative=" ", **settings):
    return server.tokenize(prompt, negative) | {"sampling_params": SMALL | settings, "request_id": uuid.uuid4().hex}


def wait_until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def submit_together(server, requests):
    """Futures of requests that the gate lets in at one moment."""
    server.abort_all_requests(reset_prefix_cache=False)
    futures = [server.submit("generate", **each) for each in requests]
    wait_until(lambda: server.get_status()["waiting"] + sum(future.done() for future in futures) == len(futures))
    server.resume()
    return futures


def generate_together(server, requests):
    return [future.result() for future in submit_together(server, requests)]


def start_and_step(server, one_request):
    """The future of a request that has taken a step."""
    before = server.get_stats().get("steps", 0)
    future = server.submit("generate", **one_request)
    wait_until(lambda: server.get_stats().get("steps", 0) > before or future.done())
    return future


class Counts:
    """How much each of the engine's counters has grown since this was made."""

    def __init__(self, server):
        self.server, self.before = server, server.get_stats()

    def __getitem__(self, name):
        return self.server.get_stats().get(name, 0) - self.before.get(name, 0)


def disturb(parameters, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter)


def add_lora(transformer, seed=0):
    if not getattr(transformer, "peft_config", None):
        transformer.add_adapter(LoraConfig(r=4, lora_alpha=16, target_modules=LORA_TARGETS))
    disturb((weight for name, weight in transformer.named_parameters() if "lora_B" in name), seed)


def assert_same_sample(output, expected):
    # Half-precision kernels round differently in each batch shape.
    exact = output.extra_fields["prompt_embeds"].dtype == torch.float32
    atol = 1e-4 if exact else 0.25
    torch.testing.assert_close(output.diffusion_output, expected.diffusion_output, atol=atol, rtol=0)
    torch.testing.assert_close(
        output.extra_fields["all_latents"], expected.extra_fields["all_latents"], atol=atol, rtol=0
    )
    torch.testing.assert_close(output.log_probs, expected.log_probs, atol=1e-5, rtol=0)
