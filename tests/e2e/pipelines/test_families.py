import pytest

from omni_rollout import WeightSyncError
from omni_rollout.base.errors import InputError
from omni_rollout.conformance import PROMPT, FamilyConformance
from omni_rollout.pipelines.checkpoint import Checkpoint
from omni_rollout.tiny.build import build_tiny_model
from tests.e2e.support import add_lora, disturb


class BuiltIn(FamilyConformance):
    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, tmp_path_factory):
        return build_tiny_model(cls.family, tmp_path_factory.mktemp(cls.family))

    def test_shapes_are_the_contracts(self, server):
        output = server.generate(**self.request(server, output_type="both"))
        shapes = {name: tuple(output.extra_fields[name].shape) for name in self.shapes}
        assert shapes == self.shapes
        assert output.diffusion_output.shape == getattr(self, "pixels", (3, 64, 96))
        assert output.extra_fields["latents_clean"].shape == self.shapes["all_latents"][1:]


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
