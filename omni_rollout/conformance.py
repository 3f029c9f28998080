"""The tests that every model family passes, through the real engine. See docs/reference/families.md."""

import itertools
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from peft import LoraConfig, get_peft_model_state_dict
from PIL import Image
from torch.testing import assert_close

from omni_rollout.api.outputs import transitions_of
from omni_rollout.base.devices import default_device
from omni_rollout.base.errors import InputError
from omni_rollout.diffusion.trainer.log_probs import compute_log_probs
from omni_rollout.diffusion.trainer.replay import ReplayCheck
from omni_rollout.pipelines.checkpoint import open_checkpoint
from omni_rollout.pipelines.reference import reference_class
from omni_rollout.pipelines.reference.base import Reference
from omni_rollout.pipelines.registry import open_family
from omni_rollout.sampling.noise import keyed_noise
from omni_rollout.sampling.plan import noise_key
from omni_rollout.server.blocking import BlockingServer

PROMPT, OTHER_PROMPT, NEGATIVE = "a red fox", "two boats on a calm lake", "blurry"
EXACT = {"dtype": "bfloat16", "engine_kwargs": {"omni_rollout": {"exact_batch": 3}}}


class FamilyConformance:
    """Subclass this under a name that starts with `Test`, and give it a class-scoped `checkpoint` fixture."""

    settings: ClassVar[dict[str, Any]] = {}
    """Laid over a small request's."""
    guidance_key: str | None = "guidance_scale"
    """None for a model that takes no guidance."""
    unguided_scale = 1
    image_count = 0
    most_clips = 0
    """How many videos, and how many sounds, a prompt may have."""
    tolerance = 2e-4
    """On a pixel or a latent, in float32."""
    architecture: ClassVar[str | None] = None
    """For a family that is not the checkpoint's own."""

    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, checkpoint: Path, request: pytest.FixtureRequest) -> Iterator[BlockingServer]:
        model = {"path": checkpoint, "architecture": cls.architecture}
        with BlockingServer(getattr(request, "param", {"dtype": "float32"}), model) as server:
            yield server

    @pytest.fixture
    def check(self, checkpoint: Path) -> ReplayCheck:
        return ReplayCheck(checkpoint, architecture=self.architecture)

    @pytest.fixture
    def reference(self, checkpoint: Path) -> Reference:
        """Override it where diffusers' pipeline lays its latents out in another way than the family does."""
        opened = open_checkpoint(checkpoint, self.architecture)
        return reference_class(opened.architecture)(opened, torch.float32, default_device())

    def images(self) -> list[Image.Image]:
        noise = torch.randint(256, (self.image_count, 70, 100, 3), generator=torch.Generator().manual_seed(0))
        return [Image.fromarray(pixels.to(torch.uint8).numpy()) for pixels in noise]

    def request(self, server: BlockingServer, prompt: str = PROMPT, guided: bool = True, **settings: Any) -> Any:
        small = {"height": 64, "width": 96, "num_inference_steps": 5, "max_sequence_length": 64, "seed": 1}
        small |= {"condition_pixels": 64 * 64, "logprobs": True}
        small |= {self.guidance_key: 3 if guided else self.unguided_scale} if self.guidance_key else {}
        return server.tokenize(prompt, NEGATIVE if guided else None, self.images()) | {
            "sampling_params": small | self.settings | settings,
            "request_id": uuid.uuid4().hex,
        }

    @pytest.mark.parametrize("server", [EXACT], ids=["bfloat16"], indirect=True)
    def test_in_exact_mode_a_trainer_gets_the_same_log_probs(self, checkpoint: Path, server: BlockingServer) -> None:
        check = ReplayCheck(checkpoint, dtype="bfloat16", architecture=self.architecture)
        for has_adapter in (False, True):
            if has_adapter:
                for transformer in check.transformers.values():
                    transformer.add_adapter(LoraConfig(r=2, lora_alpha=5, target_modules="all-linear"))
                    _disturb(tensor for name, tensor in transformer.named_parameters() if "lora_B" in name)
                    server.update_weights(transformer)
            request = self.request(server, output_type="latent", sde_window_size=3, sde_window_range=(1, 4))
            company = server.submit("generate_group", **self.request(server, OTHER_PROMPT, output_type="latent"), n=2)
            samples = server.generate_group(**request, n=4).samples()[:0:-1]
            company.result()
            assert check(samples[0], tolerance=1e-6, **request).cause is None
            log_probs = [compute_log_probs(checkpoint, check.transformers, samples, step).cpu() for step in range(3)]
            assert_close(torch.stack(log_probs, 1), torch.stack([x.log_probs for x in samples]), atol=1e-6, rtol=0)
        server.remove_lora()

    def test_without_noise_the_result_is_diffusers(self, server: BlockingServer, reference: Reference) -> None:
        output = server.generate(**self.request(server, noise_level=0, logprobs=False, condition_pixels=None))
        fields = output.extra_fields
        pixels, audio = reference.run(output.settings, PROMPT, NEGATIVE, self.images(), fields["all_latents"][0])
        assert_close(output.diffusion_output, pixels[0].cpu(), atol=self.tolerance, rtol=0)
        assert torch.equal(fields["all_timesteps"], reference.timesteps[:-1])
        if audio is not None:
            assert_close(fields["audio"], audio[0].cpu(), atol=self.tolerance * audio.abs().max().item(), rtol=0)

    def test_diffusers_pipeline_gives_each_noisy_step_its_log_prob(
        self, checkpoint: Path, server: BlockingServer, reference: Reference
    ) -> None:
        """From the prompt's text, with no code of the family's or of the loop's."""
        text, level = "A red fox, wow!", 0.7
        noisy: dict[str, Any] = {
            "sde_type": "dance_sde",
            "noise_level": level,
            "output_type": "latent",
            "condition_pixels": None,
        }
        output = server.generate(**self.request(server, text, **noisy))
        before, after = transitions_of(output.extra_fields)
        sigmas, ends = reference.follow(output.settings, text, NEGATIVE, self.images(), torch.cat([before, after[-1:]]))
        has_constant = open_family(checkpoint, self.architecture).settings_class.log_prob_has_constant
        for step, (sigma, next_sigma) in enumerate(itertools.pairwise(sigmas[: len(before) + 1])):
            x, distance = before[step].double(), sigma - next_sigma
            velocity = (x - ends[step]) / distance
            mean = x - distance * (velocity + level**2 / (2 * sigma) * (x + (1 - sigma) * velocity))
            density = torch.distributions.Normal(mean, level * distance**0.5)
            expected = density.log_prob(after[step]) - (0 if has_constant else density.log_prob(mean))
            assert expected.mean().item() == pytest.approx(output.log_probs[step].item(), abs=1e-5)
            # Errors mostly cancel in a log-prob. What is left of the step must be the very noise that was drawn.
            noise = keyed_noise(noise_key(output.settings["seed"], step, ()), x.shape)
            assert_close((after[step] - mean).float(), density.scale.float() * noise, atol=self.tolerance / 2, rtol=0)

    @pytest.mark.parametrize("guided", [False, True])
    def test_log_probs_replay(self, server: BlockingServer, check: ReplayCheck, guided: bool) -> None:
        request = self.request(server, guided=guided)
        output = server.generate(**request)
        assert (output.extra_fields["negative_prompt_embeds"] is not None) == (guided and bool(self.guidance_key))
        assert check(output, **request).cause is None
        assert not check(output, **self.request(server, OTHER_PROMPT, guided)).ok

    def test_a_batched_sample_equals_a_lone_one(self, server: BlockingServer) -> None:
        requests = [
            self.request(server),
            self.request(server, OTHER_PROMPT, seed=2, sde_type="cps"),
            self.request(server, OTHER_PROMPT, False, seed=3, num_inference_steps=6),
            self.request(server, seed=5),
            self.request(server, seed=6),
            self.request(server, seed=4, height=96, max_sequence_length=48),
        ]
        server.abort_all_requests()
        futures = [server.submit("generate", **request) for request in requests]
        while server.get_status()["waiting"] < len(requests) and not any(future.done() for future in futures):
            time.sleep(0.01)
        server.resume()
        batched = [future.result() for future in futures]
        assert server.get_stats()["largest_batch"] > 2
        for request, output in zip(requests, batched, strict=True):
            self._assert_same(output, server.generate(**request))

    def test_a_full_sync_replays(self, checkpoint: Path, server: BlockingServer, check: ReplayCheck) -> None:
        weights: dict[str, torch.Tensor] = {}
        for part, transformer in check.policies.items():
            _disturb(transformer.parameters())
            weights |= {f"{part}.{name}": tensor for name, tensor in transformer.state_dict().items()}
        request = self.request(server)
        try:
            assert server.update_weights(weights)["tensors"] == len(weights)
            output = server.generate(**request)
        finally:
            server.update_weights(checkpoint)
        assert check(output, **request).cause is None
        assert not ReplayCheck(checkpoint, architecture=self.architecture)(output, **request).ok

    def test_a_lora_on_each_linear_layer_replays(self, server: BlockingServer, check: ReplayCheck) -> None:
        config = LoraConfig(r=2, lora_alpha=6, target_modules="all-linear")
        adapter: dict[str, torch.Tensor] = {}
        for part, transformer in check.transformers.items():
            transformer.add_adapter(config)
            _disturb(tensor for name, tensor in transformer.named_parameters() if "lora_B" in name)
            adapter |= {f"{part}.{name}": tensor for name, tensor in get_peft_model_state_dict(transformer).items()}
        request = self.request(server, output_type="latent")
        try:
            assert server.update_weights(adapter, config)["tensors"] == len(adapter)
            output = server.generate(**request)
        finally:
            server.remove_lora()
        # Far tighter than a trainer needs, so that one dropped layer among all of them shows.
        assert check(output, tolerance=2e-6, **request).cause is None
        assert not check(server.generate(**request), **request).ok

    def test_a_resumed_sample_equals_the_uninterrupted_one(self, checkpoint: Path, server: BlockingServer) -> None:
        request = self.request(server, num_inference_steps=40, sde_window_size=2)
        before = server.get_stats().get("steps", 0)
        running = server.submit("generate", **request)
        while server.get_stats().get("steps", 0) == before and not running.done():
            time.sleep(0.001)
        server.cancel()
        server.resume()
        partial = running.result().partial
        resumed = server.generate(**request, resume_from=partial)
        assert partial.steps_done > 0
        settings = open_family(checkpoint, self.architecture).read_settings(resumed.settings)
        assert server.get_stats()["steps"] - before == settings.step_count
        self._assert_same(resumed, server.generate(**request))

    def test_media_that_the_model_cannot_use_is_refused(self, server: BlockingServer) -> None:
        for field, media in (
            ("image_data", [Image.new("RGB", (32, 32))] * 10),
            ("video_data", [torch.zeros(2, 3, 8, 8)] * (self.most_clips + 1)),
            ("audio_data", [torch.zeros(1600)] * (self.most_clips + 1)),
        ):
            with pytest.raises(InputError, match=field):
                server.generate(**self.request(server) | {field: media})

    def _assert_same(self, output: Any, expected: Any) -> None:
        assert_close(output.diffusion_output, expected.diffusion_output, atol=self.tolerance, rtol=0)
        assert_close(
            output.extra_fields["all_latents"], expected.extra_fields["all_latents"], atol=self.tolerance, rtol=0
        )
        assert_close(output.extra_fields.get("audio"), expected.extra_fields.get("audio"), atol=self.tolerance, rtol=0)
        assert_close(output.log_probs, expected.log_probs, atol=1e-5, rtol=0)


def _disturb(parameters: Any) -> None:
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator).to(parameter)
