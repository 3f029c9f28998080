"""Boogu-Image with none of our code: vllm-omni's own pipeline. It needs the process groups of a running engine."""

import json
from unittest import mock

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from safetensors.torch import load_file


class BooguOracle:
    def __init__(self, folder):
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm_omni.diffusion.data import OmniDiffusionConfig, TransformerConfig
        from vllm_omni.diffusion.models.boogu_image import pipeline_boogu_image as upstream

        sizes = TransformerConfig.from_dict(json.loads((folder / "transformer/config.json").read_text()))
        self.config = OmniDiffusionConfig(model=str(folder), dtype=torch.float32, tf_model_config=sizes)
        with set_current_vllm_config(VllmConfig()), self.in_context():
            self.pipeline = upstream.BooguImagePipeline(od_config=self.config)
        transformer = self.pipeline.transformer
        loaded = transformer.load_weights(load_file(folder / "transformer/diffusion_pytorch_model.safetensors").items())
        assert loaded == dict(transformer.named_parameters()).keys()
        for layer in transformer.modules():
            if hasattr(layer, "quant_method"):
                layer.quant_method.process_weights_after_loading(layer)
        self.pipeline.set_progress_bar_config(disable=True)
        self.prepare = upstream.get_boogu_image_pre_process_func(self.config)

    def in_context(self):
        from vllm_omni.diffusion.forward_context import set_forward_context

        return set_forward_context(omni_diffusion_config=self.config)

    @torch.no_grad()
    def run(self, settings, prompt, negative, images, first):
        from vllm_omni.diffusion.request import OmniDiffusionRequest
        from vllm_omni.diffusion.worker.request_batch import DiffusionRequestBatch
        from vllm_omni.inputs.data import OmniDiffusionSamplingParams

        keys = "height", "width", "num_inference_steps", "guidance_scale"
        sampling = OmniDiffusionSamplingParams(**{key: settings[key] for key in keys})
        said = {"prompt": prompt, "negative_prompt": negative, "multi_modal_data": {"image": list(images)}}
        request = self.prepare(OmniDiffusionRequest(prompt=said, sampling_params=sampling, request_id="oracle"))
        with (
            self.in_context(),
            mock.patch.object(self.pipeline, "prepare_latents", lambda *_: first[None]),
            # It draws the input image's latent, where the engine takes the mean.
            mock.patch.object(DiagonalGaussianDistribution, "sample", lambda own, generator: own.mode()),
        ):
            [output] = self.pipeline.forward(DiffusionRequestBatch(requests=[request]))
        self.timesteps = (1 - self.pipeline.scheduler.timesteps) * 1000
        return (output.output / 2 + 0.5).clamp(0, 1), None

    def follow(self, settings, prompt, negative, images, latents):
        own_step, ends = self.pipeline.scheduler.step, []

        def step(*args, **kwargs):
            ends.append(own_step(*args, **kwargs)[0][0])
            return (latents[min(len(ends), len(latents) - 1)][None],)

        with mock.patch.object(self.pipeline.scheduler, "step", step):
            self.run(settings, prompt, negative, images, latents[0])
        return [*(self.timesteps / 1000).tolist(), 0], torch.stack(ends)
