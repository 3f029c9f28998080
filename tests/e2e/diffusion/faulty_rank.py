"""A worker extension with which a test makes one rank fail."""

import torch

from omni_rollout.diffusion.extension import DiffusionExtension


class FaultyExtension(DiffusionExtension):
    def fail_in_family(self, method, rank):
        def fail(*_):
            raise ValueError(f"{method} failed")

        overrides = vars(self.model_runner.pipeline.family)
        overrides.update({method: fail}) if self.rank == rank else overrides.pop(method, None)

    def store_wrongly_once(self, rank):
        policy = self.weight_loader()

        def write_doubled(tensors):
            del policy.write
            policy.write({name: 2 * tensor for name, tensor in tensors.items()})

        if self.rank == rank:
            policy.write = write_doubled

    def run_out_of_memory_once(self, rank):
        """Between two blocks, and so between two collectives."""

        def fail(*_):
            hook.remove()
            raise torch.OutOfMemoryError

        if self.rank == rank:
            hook = self.model_runner.pipeline.transformer.transformer_blocks[1].register_forward_pre_hook(fail)
