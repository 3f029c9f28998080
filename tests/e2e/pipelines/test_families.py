import contextlib
import importlib.util
import pickle
import random
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import LoraConfig
from transformers import Qwen2_5_VLForConditionalGeneration

from omni_rollout import ReplayCheck, WeightSyncError, compute_log_probs
from omni_rollout.base.errors import InputError
from omni_rollout.base.upstream import serves
from omni_rollout.conformance import EXACT, NEGATIVE, PROMPT, FamilyConformance
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.pipelines.families.minimax_h3 import for_verl_omni
from omni_rollout.tiny.build import build_tiny_model
from tests.e2e.pipelines import by_hand, newer_trainers, operators
from tests.e2e.pipelines.bagel_oracle import BagelOracle
from tests.e2e.pipelines.boogu_oracle import BooguOracle
from tests.e2e.support import add_lora, disturb, generate_together
from tests.sounds import encoded, movie, sound

INTEGERS = [-1, 0, 1, 2, 3, 33, 10**9, 2**63, 2**64, 10**400]
NUMBERS = [-1.0, 0.0, 5e-324, 1e-9, 0.01, 0.3, 1.0, 1.99, 7.0, 100.0, 1e9, 1e308, float("inf"), float("nan")]
BLOCKS = "spatio_temporal_guidance_blocks"
MAKERS_GUIDANCE = {"audio_guidance_scale": 7, "stg_scale": 1, "modality_scale": 3, "guidance_rescale": 0.7, BLOCKS: [1]}

patches_the_worker = pytest.mark.skipif(
    importlib.util.find_spec("vllm_omni.diffusion.executor.uniproc_executor") is None,
    reason="this vllm-omni runs every worker in a process of its own",
)


def stacked_fields(samples, device):
    def field(name):
        values = [sample.extra_fields.get(name) for sample in samples]
        return None if values[0] is None else torch.stack(values).to(device)

    return field


class BuiltIn(FamilyConformance):
    feature = ""
    by_hand_settings = {}
    """Those that by_hand.py is written for."""
    one_clock = {}
    """Those under which the transformer gets one time."""
    timestep_of_noise = 1000
    nudge = 2e-4
    """A change of sigma that the model notices, and that bfloat16 mostly rounds away."""

    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, tmp_path_factory):
        if not serves(cls.feature):
            pytest.skip("this vllm-omni is too old for it")
        return build_tiny_model(cls.family, tmp_path_factory.mktemp(cls.family))

    @property
    def trained_as(self):
        name = self.family.replace("-", "_")
        return next((model for model in ("wan", "qwen_image") if name.startswith(model)), name)

    @pytest.mark.parametrize("server", [EXACT], ids=["bfloat16"], indirect=True)
    def test_in_exact_mode_diffusers_module_alone_gives_the_log_probs(self, checkpoint, server):
        modules = ReplayCheck(checkpoint, dtype="bfloat16", architecture=self.architecture).transformers
        for part, module in modules.items():
            module.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
            server.update_weights(module, component=part)
        noisy = {"output_type": "latent", "sde_type": "dance_sde", "noise_level": 0.7}
        samples = server.generate_group(**self.request(server, **noisy, **self.by_hand_settings), n=3).samples()
        server.remove_lora()
        field = stacked_fields(samples, module.device)
        timesteps, velocity_of = field("all_timesteps"), getattr(by_hand, self.trained_as)
        for step in (0, 1):
            x, after = field("all_latents")[:, step], field("all_latents")[:, step + 1].double()
            velocity = velocity_of(modules, x, timesteps[:, step], field).double()
            sigma, next_sigma = (timesteps[0, step : step + 2].double() / 1000).tolist()
            mean = x - (sigma - next_sigma) * (velocity + 0.7**2 / (2 * sigma) * (x + (1 - sigma) * velocity))
            log_probs = torch.distributions.Normal(mean, 0.7 * (sigma - next_sigma) ** 0.5).log_prob(after)
            stored = torch.stack([sample.log_probs[step] for sample in samples])
            torch.testing.assert_close(log_probs.flatten(1).mean(1).float().cpu(), stored, atol=3e-6, rtol=0)

    def velocity_by_hand(self, checkpoint, sample):
        """Of its first step, in bfloat16."""
        modules = ReplayCheck(checkpoint, dtype="bfloat16", architecture=self.architecture).transformers
        field = stacked_fields([sample], modules["transformer"].device)
        inputs = field("all_latents")[:, 0], field("all_timesteps")[:, 0]
        return getattr(by_hand, self.trained_as)(modules, *inputs, field)[0].float().cpu()

    def first_step(self, server, sigma, **settings):
        """A sample, and the velocity of its first step. Without noise, exact mode leaves it to the default blocks."""
        quiet = {"output_type": "latent", "noise_level": 0, "logprobs": False, "sigmas": [sigma, 0.4, 0.2]}
        sample = server.generate(**self.request(server, **quiet | self.by_hand_settings | settings))
        latents, timesteps = sample.extra_fields["all_latents"], sample.extra_fields["all_timesteps"]
        return sample, (latents[0] - latents[1]) / (timesteps[0] - timesteps[1]) * self.timestep_of_noise

    @pytest.mark.parametrize("server", [EXACT], ids=["bfloat16"], indirect=True)
    def test_in_default_bfloat16_the_velocity_is_a_trainers(self, checkpoint, server):
        sample, velocity = self.first_step(server, 0.91)
        expected = self.velocity_by_hand(checkpoint, sample)
        assert (velocity - expected).norm() < 0.03 * expected.norm()

    @pytest.mark.parametrize("server", [EXACT], ids=["bfloat16"], indirect=True)
    @patches_the_worker
    def test_in_default_bfloat16_timesteps_that_a_trainer_rounds_alike_give_one_velocity(self, server, monkeypatch):
        def difference(sigma):
            one, other = (self.first_step(server, x, **self.one_clock)[1] for x in (sigma, sigma + self.nudge))
            return (one - other).norm() / one.norm()

        # Some pairs lie on either side of a rounding.
        alike = [sigma for sigma in (0.9, 0.85, 0.8, 0.75, 0.65, 0.55) if difference(sigma) < 1e-4]
        assert len(alike) >= 3
        uncast = "omni_rollout.diffusion.loop.forward.predict_with_cast_inputs"
        monkeypatch.setattr(uncast, lambda family, *inputs: family.predict(*inputs))
        # The transformers of these round a timestep by themselves.
        rounds_itself = self.trained_as in ("qwen_image", "flux", "flux2_klein")
        assert all(difference(sigma) < 1e-4 for sigma in alike) == rounds_itself

    def test_sigmas_replay_and_the_settings_say_whether_it_was_guided(self, server, check):
        request = self.request(server, sigmas=[1, 0.99375, 0.9875, 0.725, 0.421875], output_type="latent")
        request = {name: value for name, value in request.items() if not name.startswith("negative_")}
        output = server.generate(**request)
        assert check(output, **request).cause is None
        assert len(output.extra_fields["all_timesteps"]) == 4
        is_guided = output.extra_fields["negative_prompt_embeds"] is not None
        assert is_guided == (self.guidance_key not in (None, "true_cfg_scale"))
        assert output.settings.get(self.guidance_key, 1) == (3 if is_guided else 1)

    @patches_the_worker
    def test_prompts_of_unlike_lengths_put_no_mask_on_attention(self, server, monkeypatch):
        from vllm_omni.diffusion.attention.layer import Attention

        def forward(layer, query, key, value, attn_metadata=None, **others):
            masks.append(attn_metadata and attn_metadata.attn_mask)
            return usual(layer, query, key, value, attn_metadata, **others)

        usual, masks = Attention.forward, []
        monkeypatch.setattr(Attention, "forward", forward)
        generate_together(server, [self.request(server, text, output_type="latent") for text in (PROMPT, "a")])
        assert [mask.shape for mask in masks if mask is not None] == []

    @pytest.mark.parametrize("server", [EXACT], ids=["bfloat16"], indirect=True)
    @pytest.mark.parametrize("training", ["full", "lora"])
    @patches_the_worker
    def test_exact_mode_calls_the_trainers_operators(self, checkpoint, server, training, monkeypatch):
        from omni_rollout.diffusion.extension import DiffusionExtension

        def watch(worker):
            exact = worker.model_runner.pipeline.denoiser.passes.exact
            return operators.watch_first_pass(exact.modules["transformer"], monkeypatch)

        trainer = ReplayCheck(checkpoint, dtype="bfloat16", architecture=self.architecture).transformer
        trainer.requires_grad_(True)
        if training == "lora":
            trainer.add_adapter(LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
            server.update_weights(trainer, component="transformer")
        monkeypatch.setattr(DiffusionExtension, "watch", watch, raising=False)
        [(arguments, engines)] = server.collective_rpc("watch")
        server.generate_group(**self.request(server, output_type="latent", num_inference_steps=3), n=3)
        server.remove_lora()
        assert any("attention" in name for name, *_ in engines)
        assert engines == operators.of_a_trainer(trainer, arguments, with_gradients=False)
        assert engines == operators.of_a_trainer(trainer, arguments, with_gradients=True)

    def assert_is_diffusers(self, server, reference, check, **settings):
        request = self.request(server, **settings)
        assert check(server.generate(**request), **request).cause is None
        output = server.generate(**self.request(server, **settings, noise_level=0, logprobs=False))
        first = output.extra_fields["all_latents"][0]
        pixels, audio = reference.run(output.settings, PROMPT, NEGATIVE, self.images(), first)
        torch.testing.assert_close(output.diffusion_output, pixels[0].cpu(), atol=self.tolerance, rtol=0)
        if audio is not None:
            loudest = audio.abs().max().item()
            torch.testing.assert_close(output.extra_fields["audio"], audio[0].cpu(), atol=2e-4 * loudest, rtol=0)

    def test_without_a_negative_prompt_it_does_what_its_pipeline_does(self, server, reference):
        request = self.request(server, noise_level=0, logprobs=False, condition_pixels=None)
        output = server.generate(**{name: x for name, x in request.items() if not name.startswith("negative_")})
        asked = output.settings | ({self.guidance_key: 3} if self.guidance_key else {})
        pixels, _ = reference.run(asked, PROMPT, None, self.images(), output.extra_fields["all_latents"][0])
        torch.testing.assert_close(output.diffusion_output, pixels[0].cpu(), atol=self.tolerance, rtol=0)

    def test_any_number_is_refused_or_gives_a_sample_that_replays(self, server, check):
        usual = server.generate(**self.request(server, output_type="latent")).settings
        pools = {key: {int: INTEGERS, float: NUMBERS}.get(type(value)) for key, value in usual.items()}
        pools |= {"flow_shift": NUMBERS, "tail_steps": INTEGERS, "sde_window_size": INTEGERS, "group_seed": INTEGERS}
        draw, replayed = random.Random(self.family), 0
        for key in sorted(filter(pools.get, pools)) * 2:
            changes = {key: draw.choice(pools[key]), "sde_type": draw.choice(["sde", "cps", "dance_sde"])}
            request = self.request(server, **{"output_type": "latent", "num_inference_steps": 3} | changes)
            try:
                output = server.generate(**request)
            except InputError as error:
                assert error.field, changes
            else:
                assert check(output, **request).cause is None, changes
                replayed += 1
        assert replayed > 5

    def test_shapes_are_the_contracts(self, server):
        output = server.generate(**self.request(server, output_type="both"))
        shapes = {name: tuple(output.extra_fields[name].shape) for name in self.shapes}
        assert shapes == self.shapes
        assert output.diffusion_output.shape == getattr(self, "pixels", (3, 64, 96))
        kind, sound = "video" if hasattr(self, "pixels") else "image", ["audio", "audio_latent"] * ("audio" in shapes)
        names = [f"{kind}_latent", f"{kind}_preview", *sound]
        named = server.generate(**self.request(server, output_type="latent", requested_outputs=names))
        assert (named.primary_artifact, named.preview_artifact, named.artifacts.keys()) == (*names[:2], {*names})
        assert named.artifacts[names[1]].data.equal((255 * output.diffusion_output).round().byte())
        assert named.diffusion_output.equal(output.extra_fields["latents_clean"])
        with pytest.raises(InputError, match=r"requested_outputs: .* makes no"):
            server.generate(**self.request(server, requested_outputs=["image_preview", "video_preview"]))
        assert output.extra_fields["latents_clean"].shape == getattr(self, "clean", self.shapes["all_latents"][1:])


class TestQwenImage(BuiltIn):
    family, guidance_key = "qwen-image", "true_cfg_scale"
    shapes = {"all_latents": (5, 24, 64), "all_timesteps": (4,)}


class TestBagel(BuiltIn):
    family, guidance_key = "bagel", "cfg_text_scale"
    shapes = {"all_latents": (4, 24, 64), "all_timesteps": (3,)}
    # Its attention rounds to bfloat16.
    tolerance, timestep_of_noise = 5e-3, 1
    test_in_exact_mode_diffusers_module_alone_gives_the_log_probs = None

    @pytest.fixture
    def reference(self, checkpoint):
        return BagelOracle(checkpoint)

    @torch.no_grad()
    def velocity_by_hand(self, checkpoint, sample):
        oracle, fields = BagelOracle(checkpoint, torch.bfloat16), sample.extra_fields
        inputs = fields["all_latents"][0], fields["all_timesteps"][0].item()
        conditional, negative = (oracle.velocity(*inputs, text, 6).float() for text in (PROMPT, NEGATIVE))
        return oracle.combine(conditional, negative, conditional, 3.0, 1.0, "global", 0.0)

    @pytest.mark.parametrize("kind", ["global", "channel", "text_channel"])
    def test_each_renormalisation_is_vllm_omnis(self, server, reference, check, kind):
        guidance = {"cfg_img_scale": 1.5, "cfg_interval": (0.6, 0.95), "cfg_renorm_min": 0.3}
        self.assert_is_diffusers(server, reference, check, cfg_renorm_type=kind, **guidance)

    def test_a_prompt_that_is_cached_can_get_an_empty_negative_one(self, server):
        server.reset_prefix_cache()
        server.generate(**self.request(server, guided=False))
        assert server.generate(**self.request(server, guided=False, cfg_text_scale=4)).stop_reason == "completed"

    def test_a_group_has_one_kv_cache_for_each_branch(self, server):
        server.reset_prefix_cache()
        before = server.get_stats().get("encoder_calls", 0)
        server.generate_group(**self.request(server, guided=False, cfg_text_scale=4), n=4)
        assert server.get_stats()["encoder_calls"] - before == 2


class TestBooguImage(BuiltIn):
    family, image_count = "boogu-image", 1
    shapes = {"all_latents": (5, 16, 8, 12), "condition_image_latents": (16, 8, 12)}
    test_in_exact_mode_diffusers_module_alone_gives_the_log_probs = None

    @pytest.fixture
    def reference(self, checkpoint, server):
        if not serves("MiniMaxH3Pipeline"):
            pytest.skip("this vllm-omni has no pipeline for it")
        return BooguOracle(checkpoint)

    @torch.no_grad()
    def velocity_by_hand(self, checkpoint, sample):
        """diffusers has no module for it, so the trainer's is this package's."""
        module = ReplayCheck(checkpoint, dtype="bfloat16").transformer
        field = stacked_fields([sample], module.device)
        inputs = field("all_latents")[:, 0].bfloat16(), (1 - field("all_timesteps")[:, 0] / 1000).bfloat16()
        image = field("condition_image_latents")
        return by_hand.plain_cfg(lambda side: -module(*inputs, field(f"{side}prompt_embeds"), None, image).float())[
            0
        ].cpu()

    def request(self, server, prompt=PROMPT, guided=True, **settings):
        # The limit counts the instruction too.
        return super().request(server, prompt, guided, **settings | {"max_sequence_length": 128})

    def test_from_text_it_is_vllm_omnis(self, server, reference, check, monkeypatch):
        monkeypatch.setattr(self, "image_count", 0)
        self.assert_is_diffusers(server, reference, check)

    def test_without_a_negative_prompt_it_is_guided_by_an_empty_one(self, server, reference):
        request = self.request(server, noise_level=0, logprobs=False, height=None, width=None)
        del request["negative_prompt_ids"]
        output = server.generate(**request)
        pixels, _ = reference.run(output.settings, PROMPT, None, self.images(), output.extra_fields["all_latents"][0])
        torch.testing.assert_close(output.diffusion_output, pixels[0], atol=self.tolerance, rtol=0)

    def test_a_trainers_micro_batch_may_mix_prompts(self, checkpoint, server, check):
        samples = [server.generate(**self.request(server, text, output_type="latent")) for text in (PROMPT, "a")]
        stored = torch.stack([sample.log_probs[1] for sample in samples])
        torch.testing.assert_close(compute_log_probs(checkpoint, check.transformer, samples, 1), stored)


class TestDualGrpo(BuiltIn):
    family, guidance_key, architecture = "qwen-image", "true_cfg_scale", "QwenImageDualGrpo"
    settings, shapes = {"max_new_tokens": 6}, {"all_latents": (5, 24, 64), "llm_response_ids": (6,)}

    def test_the_response_has_transformers_log_probs(self, checkpoint, server):
        encoder = Qwen2_5_VLForConditionalGeneration.from_pretrained(checkpoint / "text_encoder")
        requests = [self.request(server, text, temperature=0.7, llm_logprobs=True) for text in (PROMPT, "a")]
        for request, output in zip(requests, generate_together(server, requests), strict=True):
            fields, prompt = output.extra_fields, request["prompt_ids"]
            written = fields["llm_response_ids"][fields["llm_response_mask"].bool()]
            logits = encoder(torch.tensor([[*prompt, *written]])).logits[0, len(prompt) - 1 : -1]
            table = (logits / 0.7).log_softmax(1).detach()
            torch.testing.assert_close(fields["llm_all_log_probs"][: len(written)], table, atol=1e-4, rtol=0)
            chosen = table.gather(1, written[:, None])[:, 0]
            torch.testing.assert_close(fields["llm_log_probs"][: len(written)], chosen, atol=1e-4, rtol=0)
        greedy = server.generate(**self.request(server, temperature=0)).extra_fields["llm_response_ids"]
        expected = encoder.generate(torch.tensor([requests[0]["prompt_ids"]]), do_sample=False, max_new_tokens=6)
        assert greedy.tolist() == expected[0, -6:].tolist()

    def test_verl_omnis_later_trainer_asks_for_the_response_and_then_for_the_image(self, server, check):
        sent = {"for_verl_omni": True, "response_length": 9, "ar_logprobs": True, "temperature": 0.7, "top_k": 0}
        both = server.generate(**self.request(server, temperature=0.7, max_new_tokens=9)).extra_fields
        steps = server.get_stats()["steps"]
        output = server.generate(**self.request(server, **sent, stage="ar"))
        fields = output.extra_fields
        assert (server.get_stats()["steps"], output.artifacts, output.log_probs) == (steps, {}, None)
        assert fields["ar_response_ids"] == both["llm_response_ids"].tolist()
        assert fields["ar_response_mask"] == both["llm_response_mask"].tolist()
        assert fields["ar_all_log_probs"].equal(both["llm_log_probs"])
        assert fields["refined_prompt"][1] == {"role": "user", "content": both["text_encoder_responses"].strip()}
        image = server.generate(**(request := self.request(server, **sent)))
        assert image.extra_fields["all_latents"].equal(both["all_latents"])
        assert not [name for name in image.extra_fields if name.startswith(("llm_", "ar_"))]
        assert check(image, **request).cause is None

    def test_an_adapter_on_the_encoder_drops_cached_encodings_and_is_fingerprinted(self, server, check):
        request, encoder = self.request(server, output_type="latent"), check.policies["text_encoder"]
        before = server.generate(**request)
        encoder.add_adapter(LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
        try:
            server.update_weights(encoder, component="text_encoder")
            after = server.generate(**request)
        finally:
            server.remove_lora()
        assert not after.extra_fields["prompt_embeds"].equal(before.extra_fields["prompt_embeds"])
        assert check(after, **request).cause is None
        assert check(before, **request).cause.startswith("weights")


class TestSd3(BuiltIn):
    family = "sd3"
    shapes = {
        "all_latents": (5, 16, 8, 12),
        "prompt_embeds": (77 + 64, 32),
        "negative_prompt_embeds_mask": (77 + 64,),
        "negative_pooled_prompt_embeds": (16,),
    }

    def test_a_missing_encoders_ids_are_named(self, server):
        request = self.request(server)
        del request["extra_prompt_ids"]["t5"]
        with pytest.raises(InputError, match=r"extra_prompt_ids\['t5'\]"):
            server.generate(**request)

    def test_a_size_past_the_position_table_is_refused(self, server):
        with pytest.raises(InputError, match=r"height: .* limit of 1024"):
            server.generate(**self.request(server, height=1040))


class TestFlux(BuiltIn):
    family, guidance_key = "flux", "true_cfg_scale"
    shapes = {"all_latents": (5, 24, 64), "pooled_prompt_embeds": (8,), "img_ids": (24, 3), "txt_ids": (64, 3)}

    def test_requests_with_unlike_distilled_guidance_each_replay(self, server, check):
        requests = [self.request(server, guided=False, guidance_scale=scale) for scale in (2.0, 6.0)]
        outputs = [future.result() for future in [server.submit("generate", **request) for request in requests]]
        assert all(check(output, **request).ok for output, request in zip(outputs, requests, strict=True))
        assert not outputs[0].diffusion_output.equal(outputs[1].diffusion_output)

    def test_verl_omnis_dance_grpo_replays_a_random_share_of_the_steps(self, server, check):
        sent = {"algorithm": "dance_grpo", "sde_type": "dance_sde", "noise_level": 0.3, "num_inference_steps": 16}
        request = self.request(server, guided=False, **sent, for_verl_omni=True, guidance_scale=None)
        samples = server.generate_group(**request, n=2).samples()
        for sample in samples:
            replayed = list(newer_trainers.flux(check.transformer, sample.extra_fields, 16, 0.3))
            assert (len(replayed), sample.extra_fields["media_kind"]) == (9, "image")
            assert sample.log_probs.tolist() == pytest.approx(replayed, abs=1e-5)
            assert check(sample, **request).cause is None
        first, second = (sample.extra_fields["all_timesteps"].tolist() for sample in samples)
        assert set(first) != set(second)
        assert first != sorted(first, reverse=True)


class WanTests(BuiltIn):
    family, settings, pixels = "wan", {"num_frames": 4}, (5, 3, 64, 96)
    shapes = {"all_latents": (5, 16, 2, 8, 12), "prompt_embeds": (64, 32), "negative_prompt_embeds_mask": (64,)}

    def test_frames_past_the_position_table_are_refused(self, server):
        with pytest.raises(InputError, match="num_frames: 4401 is over the model's limit of"):
            server.generate(**self.request(server, num_frames=4401))

    def test_each_transformer_gets_its_own_weights(self, checkpoint, server, check, tmp_path):
        if (second := check.transformers.get("transformer_2")) is None:
            pytest.skip("it has one")
        request = self.request(server, num_inference_steps=8, output_type="latent")

        def replays_after(weights, **options):
            server.update_weights(weights, **options)
            return check(server.generate(**request), **request).ok

        try:
            disturb(second.parameters())
            with pytest.raises(WeightSyncError, match="component='transformer_2'"):
                server.update_weights(second.state_dict())
            assert replays_after(second.state_dict(), component="transformer_2")
            disturb(second.parameters())
            second.save_pretrained(tmp_path / "transformer_2")
            assert replays_after(tmp_path / "transformer_2")
            for seed, module in enumerate(check.transformers.values()):
                add_lora(module, seed)
                assert replays_after(module)
        finally:
            server.update_weights(checkpoint)
            server.remove_lora()


class TestWan(WanTests):
    def test_the_second_transformer_has_a_guidance_scale_of_its_own(self, server, reference, check):
        self.assert_is_diffusers(server, reference, check, guidance_scale_2=6.0, num_inference_steps=8)

    def test_the_second_transformer_alone_may_be_guided(self, server, reference):
        quiet = {"noise_level": 0, "logprobs": False, "num_inference_steps": 8}
        output = server.generate(**self.request(server, guidance_scale=1, guidance_scale_2=4, **quiet))
        # diffusers guides neither unless the first scale is above 1.
        settings = output.settings | {"guidance_scale": 1 + 1e-9}
        pixels, _ = reference.run(settings, PROMPT, NEGATIVE, [], output.extra_fields["all_latents"][0])
        torch.testing.assert_close(output.diffusion_output, pixels[0].cpu(), atol=self.tolerance, rtol=0)


@pytest.mark.slow
class TestWanTi2v(WanTests):
    family = "wan-ti2v"
    shapes = {"all_latents": (5, 48, 2, 4, 6)}


class TestWanTi2vFromAnImage(WanTests):
    family, image_count, settings, pixels = "wan-ti2v", 1, {"num_frames": 9}, (9, 3, 64, 96)
    shapes, clean = {"all_latents": (5, 48, 2, 4, 6), "condition_image_latents": (48, 1, 4, 6)}, (48, 3, 4, 6)

    def test_the_given_frame_comes_back_as_it_went_in(self, server):
        fields = server.generate(**self.request(server, output_type="both")).extra_fields
        assert fields["latents_clean"][:, :1].equal(fields["condition_image_latents"])


class TestWanI2v(WanTests):
    family, image_count, settings, pixels = "wan-i2v", 2, {"num_frames": 9}, (9, 3, 64, 96)
    shapes = {"all_latents": (5, 16, 3, 8, 12), "condition_image_latents": (20, 3, 8, 12)}


class TestZImage(BuiltIn):
    family, unguided_scale = "z-image", 0
    shapes = {"all_latents": (5, 16, 8, 12)}


class TestFlux2Klein(BuiltIn):
    family, image_count = "flux2-klein", 2
    shapes = {"all_latents": (5, 24, 128), "prompt_embeds": (64, 96), "condition_image_latents": (2 * 3 * 4, 128)}


class TestLtx2(BuiltIn):
    family, settings, pixels = "ltx2", {"num_frames": 9}, (9, 3, 64, 96)
    shapes = {
        **dict.fromkeys(("all_latents", "all_next_latents"), (4, 2 * 6 + 9, 32)),
        **dict.fromkeys(("prompt_embeds", "audio_prompt_embeds", "negative_audio_prompt_embeds"), (64, 32)),
        **{"video_seq_len": (), "audio": (2, (4 * 9 - 3) * 480)},
    }

    @pytest.mark.parametrize("keys", [*sorted(MAKERS_GUIDANCE.keys() - {BLOCKS}), None], ids=str)
    def test_each_kind_of_guidance_is_diffusers(self, server, reference, check, keys):
        chosen = {key: value for key, value in MAKERS_GUIDANCE.items() if keys is None or key in (keys, BLOCKS)}
        self.assert_is_diffusers(server, reference, check, **chosen)

    def test_from_an_image_it_is_diffusers(self, server, reference, check, monkeypatch):
        if not serves("LTX-2 from an image"):
            pytest.skip("this vllm-omni is too old for it")
        monkeypatch.setattr(self, "image_count", 1)
        self.assert_is_diffusers(server, reference, check, **MAKERS_GUIDANCE)

    def test_the_distilled_models_sigmas_give_diffusers_video(self, server, reference, check):
        self.assert_is_diffusers(server, reference, check, sigmas=[1, 0.99375, 0.9875, 0.909375, 0.725, 0.421875])

    def test_verl_omni_gets_the_latents_that_diffusers_decodes(self, server, reference):
        quiet = {"noise_level": 0, "logprobs": False, "output_type": "latent", "for_verl_omni": True}
        output = server.generate(**self.request(server, **quiet))
        vaes = {"video_latent": reference.pipeline.vae, "audio_latent": reference.pipeline.audio_vae}
        with contextlib.ExitStack() as stack:
            decodes = {
                name: stack.enter_context(mock.patch.object(x, "decode", wraps=x.decode)) for name, x in vaes.items()
            }
            reference.run(output.settings, PROMPT, NEGATIVE, [], output.extra_fields["all_latents"][0])
        for name, decode in decodes.items():
            torch.testing.assert_close(output.artifacts[name].data, decode.call_args.args[0][0], atol=2e-4, rtol=0)
        assert [each.spec.layout for each in output.artifacts.values()] == ["CTHW", "CTF"]
        assert output.diffusion_output.equal(output.artifacts["video_latent"].data)

    def test_the_second_releases_partial_state_resumes(self, server):
        stored = pickle.loads((Path(__file__).parents[2] / "fixtures/f467493/partial_ltx2.pickle").read_bytes())
        resumed = server.generate(**stored["request"], resume_from=stored["aborted"].partial)
        torch.testing.assert_close(resumed.diffusion_output, stored["whole"], atol=1e-3, rtol=0)

    def test_a_window_with_gaps_replays_and_survives_a_group(self, checkpoint, server, check):
        request = self.request(server, num_inference_steps=12, sde_window_size=4, sde_contiguous=False)
        sample = server.generate_group(**request, n=2).samples()[1]
        fields = sample.extra_fields
        assert not fields["all_latents"][1:].equal(fields["all_next_latents"][:-1])
        assert check(sample, **request).cause is None
        log_probs = [compute_log_probs(checkpoint, check.transformer, [sample], step) for step in range(4)]
        torch.testing.assert_close(torch.cat(log_probs).cpu(), sample.log_probs, atol=1e-6, rtol=0)


@pytest.mark.slow
class TestLtx2FromAnImage(BuiltIn):
    family, image_count, pixels, feature = "ltx2", 1, (9, 3, 64, 96), "LTX-2 from an image"
    settings, shapes, clean = (
        {"num_frames": 9} | MAKERS_GUIDANCE,
        {"all_latents": (4, 6 + 9, 32), "audio": (2, 15840)},
        (2 * 6 + 9, 32),
    )
    by_hand_settings = dict.fromkeys(MAKERS_GUIDANCE)

    def request(self, server, prompt=PROMPT, guided=True, **settings):
        # The sound's guidance takes a negative prompt too.
        return super().request(server, prompt, guided, **({} if guided else {"audio_guidance_scale": 1}) | settings)


class TestMiniMaxH3(BuiltIn):
    family, guidance_key, settings, pixels = "minimax-h3", None, {"num_frames": 20}, (22, 3, 64, 96)
    feature = "MiniMaxH3Pipeline"
    one_clock, nudge = {"flow_shift": 1, "audio_flow_shift": 1}, 1e-3
    shapes = {"all_latents": (4, 7 * 6 * 96 + 2 * 37 * 32), "latent_meta": (6,), "audio": (2, 37 * 800)}

    def test_diffusion_nft_gets_what_verl_omnis_adapter_gives(self, server):
        sent = {"algorithm": "diffusion_nft", "output_type": "pt", "minimax_h3_token_id_native": True}
        fields = server.generate(**self.request(server, **sent, video_flow_shift=3.0)).extra_fields
        assert fields["latent_meta"].tolist() == [42, 74, 7, 4, 6, 37]
        assert fields["train_timesteps"].tolist() == pytest.approx([1000, 900, 750, 500])
        assert (fields["latents_clean"].shape, fields["audio_sample_rate"]) == ((42 * 96 + 74 * 32,), 32_000)

    def test_a_newer_verl_omni_gets_as_many_steps_as_its_own_engine_takes(self, server):
        sent = {"algorithm": "diffusion_nft", "for_verl_omni": True, "num_inference_steps": 4, "video_flow_shift": 3.0}
        fields = server.generate(**self.request(server, **sent, output_type="latent")).extra_fields
        assert fields["train_timesteps"].tolist() == pytest.approx([1000, 900, 750, 500])

    def test_verl_omni_gets_the_keyframes_and_vllm_omnis_own_axes(self, server, monkeypatch):
        from vllm_omni.diffusion.models.minimax_h3 import packed_tokens

        monkeypatch.setattr(self, "image_count", 2)
        sent = {"algorithm": "diffusion_nft", "for_verl_omni": True, "max_sequence_length": 256}
        output = server.generate(**self.request(server, **sent, output_type="latent"))
        fields, video, audio = output.extra_fields, output.artifacts["video_latent"], output.artifacts["audio_latent"]
        assert (video.spec.layout, audio.spec.layout) == ("CTHW", "CLT") and output.diffusion_output.equal(video.data)
        video_rows = packed_tokens.minimax_h3_patchify_video_latent(video.data[None], patch_size=(1, 2, 2))
        audio_rows = packed_tokens.minimax_h3_pack_audio_latent(audio.data)
        assert fields["latents_clean"].equal(torch.cat([video_rows.flatten(), audio_rows.flatten()]))
        assert (fields["keyframe_frame_indices"].tolist(), fields["condition_video_rows"].shape) == ([0, -1], (12, 96))

    @pytest.mark.parametrize("keyframes", [0, 2])
    def test_verl_omnis_flow_grpo_replays_on_two_schedules(self, server, check, keyframes, monkeypatch):
        monkeypatch.setattr(self, "image_count", keyframes)
        sent = {"sde_type": "cps", "noise_level": 0.8, "sde_window_size": 2, "sde_window_range": (0, 4)}
        sent |= {"sde_contiguous": False, "for_verl_omni": True, "output_type": "latent", "max_sequence_length": 256}
        requests = [self.request(server, text, **sent, seed=seed) for seed, text in enumerate((PROMPT, "a cat"))]
        outputs = generate_together(server, requests)
        for output in outputs:
            replayed = list(newer_trainers.minimax_h3(check.transformer, output.extra_fields, 5, 0.8))
            assert output.log_probs.tolist() == pytest.approx(replayed, abs=1e-6)
        # The trainer stacks them, and takes one step for a micro-batch.
        first, second = (output.extra_fields for output in outputs)
        assert first["h3_step_indices"].equal(second["h3_step_indices"])
        assert all(first[name].shape == second[name].shape for name in first if name.startswith(("h3_", "prompt_tok")))

    def test_two_schedules_replay_and_without_noise_change_nothing(self, server, check):
        request = self.request(server, two_schedules=True, output_type="latent")
        assert check(server.generate(**request), **request).cause is None
        quiet = {"noise_level": 0, "logprobs": False, "output_type": "latent"}
        one, two = (server.generate(**self.request(server, **quiet, two_schedules=x)) for x in (False, True))
        torch.testing.assert_close(two.diffusion_output, one.diffusion_output, atol=self.tolerance, rtol=0)

    def test_requests_with_unlike_shifts_each_replay(self, server, check):
        requests = [self.request(server, flow_shift=shift, output_type="latent") for shift in (2, 12)]
        for output, request in zip(generate_together(server, requests), requests, strict=True):
            assert check(output, **request).cause is None

    @pytest.mark.parametrize("indices", [(0,), (-1,), (0, -1)])
    def test_keyframes_give_diffusers_video(self, server, reference, check, indices, monkeypatch):
        monkeypatch.setattr(self, "image_count", len(indices))
        self.assert_is_diffusers(server, reference, check, task="fl2va", frame_indices=indices)


@pytest.mark.slow
class TestMiniMaxH3FromReferences(BuiltIn):
    family, guidance_key, image_count, pixels = "minimax-h3", None, 2, (22, 3, 64, 96)
    architecture = feature = "MiniMaxH3Ref2VA"
    most_clips = 3
    one_clock, nudge = TestMiniMaxH3.one_clock, TestMiniMaxH3.nudge
    settings = {"num_frames": 20, "reference_image_short_edge": 64, "reference_video_short_edge": 64}
    shapes = {"all_latents": (4, 7 * 6 * 96 + 2 * 37 * 32), "reference_shapes": (2, 3), "audio": (2, 37 * 800)}

    def test_verl_omnis_flow_grpo_rebuilds_the_layout_of_the_references(self, server, check, monkeypatch):
        sent = {"sde_type": "cps", "noise_level": 0.8, "sde_window_size": 2, "sde_window_range": (0, 4)}
        sent |= {"for_verl_omni": True, "output_type": "latent", "max_sequence_length": 512}
        draw = torch.Generator().manual_seed(0)
        request = self.request(server, **sent) | {
            "video_data": [torch.randint(256, (22, 64, 96, 3), generator=draw).byte().numpy()],
            "audio_data": [((torch.rand(2, 16_000, generator=draw) - 0.5).numpy(), 32_000)],
        }
        with pytest.raises(InputError, match="task: ref2va needs a verl-omni that trains it"):
            server.generate(**request)
        monkeypatch.setattr(for_verl_omni, "SERIALIZER", f"{newer_trainers.__name__}:listed_blocks")
        output = server.generate(**request)
        fields = newer_trainers.with_references_in_the_layout(output.extra_fields)
        replayed = list(newer_trainers.minimax_h3(check.transformer, fields, 5, 0.8))
        assert output.log_probs.tolist() == pytest.approx(replayed, abs=1e-6)
        assert (fields["ref_block_count"].tolist(), fields["condition_image_latents"]) == ([4], None)

    def test_a_video_and_a_sound_give_diffusers_video(self, server, reference, check, monkeypatch):
        from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3AudioReference, MiniMaxH3VideoReference

        draw = torch.Generator().manual_seed(0)
        frames = torch.randint(256, (22, 64, 96, 3), generator=draw).byte().numpy()
        sound = torch.rand(2, 16_000, generator=draw) - 0.5
        reference.recordings = [MiniMaxH3VideoReference(frames, 24.0), MiniMaxH3AudioReference(sound, 32_000)]
        media, plain = {"video_data": [frames], "audio_data": [(sound.numpy(), 32_000)]}, self.request
        monkeypatch.setattr(self, "request", lambda *args, **settings: plain(*args, **settings) | media)
        self.assert_is_diffusers(server, reference, check)

    def test_a_videos_sound_track_conditions_it_as_in_diffusers(self, server, reference, check, monkeypatch, tmp_path):
        from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3VideoReference

        (tmp_path / "track.wav").write_bytes(encoded(sound(29_000), 32_000, "wav"))
        frames = torch.randint(256, (22, 64, 96, 3), generator=torch.Generator().manual_seed(0)).byte().numpy()
        file = movie(frames, 24, f"-i {tmp_path}/track.wav -c:v libx264rgb -qp 0 -c:a pcm_s16le -f mov FILE")
        (tmp_path / "clip.mov").write_bytes(file)
        reference.recordings, plain = [MiniMaxH3VideoReference.from_file(str(tmp_path / "clip.mov"))], self.request
        assert reference.recordings[0].has_audio
        monkeypatch.setattr(
            self, "request", lambda *args, **settings: plain(*args, **settings) | {"video_data": [file]}
        )
        self.assert_is_diffusers(server, reference, check)
        monkeypatch.setattr(for_verl_omni, "SERIALIZER", f"{newer_trainers.__name__}:listed_blocks")
        sent = {"sde_type": "cps", "noise_level": 0.8, "for_verl_omni": True, "max_sequence_length": 512}
        output = server.generate(**self.request(server, **sent, output_type="latent"))
        replayed = newer_trainers.minimax_h3(
            check.transformer, newer_trainers.with_references_in_the_layout(output.extra_fields), 5, 0.8
        )
        assert output.log_probs.tolist() == pytest.approx(list(replayed), abs=1e-6)


@pytest.mark.slow
class TestWan21(WanTests):
    family = "wan-2.1"


@pytest.mark.slow
class TestWan21FromAnImage(WanTests):
    family, image_count, settings, pixels = "wan-2.1-i2v", 1, {"num_frames": 9}, (9, 3, 64, 96)
    shapes = {"all_latents": (5, 16, 3, 8, 12), "image_embeds": (1, 5, 16), "prompt_embeds": (512, 32)}


class EditTests(BuiltIn):
    family, guidance_key, image_count = "qwen-image-edit", "true_cfg_scale", 1
    shapes = {"all_latents": (5, 24, 64), "condition_image_latents": (16, 64)}

    def test_ids_that_a_trainer_has_expanded_are_not_expanded_again(self, checkpoint, server, check):
        processor = Checkpoint(checkpoint).load("processor")
        request = self.request(server, guided=False, max_sequence_length=128)
        text = processor.tokenizer.decode(request["prompt_ids"])
        request["prompt_ids"] = processor(text=text, images=self.images()).input_ids
        output = server.generate(**request)
        assert len(output.extra_fields["prompt_embeds"]) == len(request["prompt_ids"][0]) - 64
        assert output.extra_fields["img_shapes"] == [(1, 4, 6), *[(1, 4, 4)] * self.image_count]
        assert check(output, **request).ok

    def test_a_bad_image_or_placeholder_is_refused(self, server):
        with pytest.raises(InputError, match=r"image_data\[0\]: cannot be read"):
            server.generate(**self.request(server) | {"image_data": [b"not a picture"]})
        with pytest.raises(InputError, match="prompt_ids: has a place for 0 image"):
            server.generate(**self.request(server) | server.tokenize(PROMPT))


@pytest.mark.slow
class TestQwenImageEdit(EditTests):
    """Edit-Plus runs the same code, with more images."""


class TestQwenImageEditPlus(EditTests):
    family, image_count = "qwen-image-edit-plus", 2
    shapes = {"all_latents": (5, 24, 64), "condition_image_latents": (32, 64)}
