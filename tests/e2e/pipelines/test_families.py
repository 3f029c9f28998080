import pickle
import random
from pathlib import Path

import pytest
import torch
from peft import LoraConfig

from omni_rollout import ReplayCheck, WeightSyncError, compute_log_probs
from omni_rollout.base.errors import InputError
from omni_rollout.base.upstream import serves
from omni_rollout.conformance import EXACT, PROMPT, FamilyConformance
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.tiny.build import build_tiny_model
from tests.e2e.pipelines import by_hand
from tests.e2e.support import add_lora, disturb, generate_together

INTEGERS = [-1, 0, 1, 2, 3, 33, 10**9, 2**63, 2**64, 10**400]
NUMBERS = [-1.0, 0.0, 5e-324, 1e-9, 0.01, 0.3, 1.0, 1.99, 7.0, 100.0, 1e9, 1e308, float("inf"), float("nan")]


class BuiltIn(FamilyConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, tmp_path_factory):
        if cls.family == "minimax-h3" and not serves("MiniMaxH3Pipeline"):
            pytest.skip("this vllm-omni is too old for it")
        return build_tiny_model(cls.family, tmp_path_factory.mktemp(cls.family))

    @property
    def trained_as(self):
        name = self.family.replace("-", "_")
        return next((model for model in ("wan", "qwen_image") if name.startswith(model)), name)

    @pytest.mark.parametrize("server", [EXACT], ids=["bfloat16"], indirect=True)
    def test_in_exact_mode_diffusers_module_alone_gives_the_log_probs(self, checkpoint, server):
        modules = ReplayCheck(checkpoint, dtype="bfloat16").transformers
        for part, module in modules.items():
            module.add_adapter(LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))
            server.update_weights(module, component=part)
        request = self.request(server, output_type="latent", sde_type="dance_sde", noise_level=0.7)
        samples = server.generate_group(**request, n=3).samples()
        server.remove_lora()

        def field(name):
            values = [sample.extra_fields.get(name) for sample in samples]
            return None if values[0] is None else torch.stack(values).to(module.device)

        timesteps, velocity_of = field("all_timesteps"), getattr(by_hand, self.trained_as)
        for step in (0, 1):
            x, after = field("all_latents")[:, step], field("all_latents")[:, step + 1].double()
            velocity = velocity_of(modules, x, timesteps[:, step], field).double()
            sigma, next_sigma = (timesteps[0, step : step + 2].double() / 1000).tolist()
            mean = x - (sigma - next_sigma) * (velocity + 0.7**2 / (2 * sigma) * (x + (1 - sigma) * velocity))
            log_probs = torch.distributions.Normal(mean, 0.7 * (sigma - next_sigma) ** 0.5).log_prob(after)
            stored = torch.stack([sample.log_probs[step] for sample in samples])
            torch.testing.assert_close(log_probs.flatten(1).mean(1).float().cpu(), stored, atol=3e-6, rtol=0)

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


class TestWan(BuiltIn):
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


class TestWanTi2v(TestWan):
    family = "wan-ti2v"
    shapes = {"all_latents": (5, 48, 2, 4, 6)}


class TestWanTi2vFromAnImage(TestWan):
    family, image_count, settings, pixels = "wan-ti2v", 1, {"num_frames": 9}, (9, 3, 64, 96)
    shapes, clean = {"all_latents": (5, 48, 2, 4, 6), "condition_image_latents": (48, 1, 4, 6)}, (48, 3, 4, 6)

    def test_the_given_frame_comes_back_as_it_went_in(self, server):
        fields = server.generate(**self.request(server, output_type="both")).extra_fields
        assert fields["latents_clean"][:, :1].equal(fields["condition_image_latents"])


class TestWanI2v(TestWan):
    family, image_count, settings, pixels = "wan-i2v", 2, {"num_frames": 9}, (9, 3, 64, 96)
    shapes = {"all_latents": (5, 16, 3, 8, 12), "condition_image_latents": (20, 3, 8, 12)}


class TestZImage(BuiltIn):
    family = "z-image"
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


class TestMiniMaxH3(BuiltIn):
    family, guidance_key, settings, pixels = "minimax-h3", None, {"num_frames": 20}, (22, 3, 64, 96)
    shapes = {"all_latents": (4, 7 * 6 * 96 + 2 * 37 * 32), "latent_meta": (6,), "audio": (2, 37 * 800)}

    def test_diffusion_nft_gets_what_verl_omnis_adapter_gives(self, server):
        sent = {"algorithm": "diffusion_nft", "output_type": "pt", "minimax_h3_token_id_native": True}
        fields = server.generate(**self.request(server, **sent, video_flow_shift=3.0)).extra_fields
        assert fields["latent_meta"].tolist() == [42, 74, 7, 4, 6, 37]
        assert fields["train_timesteps"].tolist() == pytest.approx([1000, 900, 750, 500])
        assert (fields["latents_clean"].shape, fields["audio_sample_rate"]) == ((42 * 96 + 74 * 32,), 32_000)

    def test_requests_with_unlike_shifts_each_replay(self, server, check):
        requests = [self.request(server, flow_shift=shift, output_type="latent") for shift in (2, 12)]
        for output, request in zip(generate_together(server, requests), requests, strict=True):
            assert check(output, **request).cause is None

    @pytest.mark.parametrize("indices", [(0,), (-1,), (0, -1)])
    def test_keyframes_give_diffusers_video(self, server, reference, check, indices, monkeypatch):
        monkeypatch.setattr(self, "image_count", len(indices))
        request = self.request(server, task="fl2va", frame_indices=indices)
        assert check(server.generate(**request), **request).cause is None
        output = server.generate(**self.request(server, frame_indices=indices, noise_level=0, logprobs=False))
        pixels, _ = reference.run(output.settings, PROMPT, None, self.images(), output.extra_fields["all_latents"][0])
        torch.testing.assert_close(output.diffusion_output, pixels[0].cpu(), atol=2e-4, rtol=0)


@pytest.mark.slow
class TestWan21(TestWan):
    family = "wan-2.1"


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
