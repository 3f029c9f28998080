"""A worker extension under which a request's `group_seed` can make its forward pass raise, or kill the worker."""

import os

from omni_rollout.diffusion.extension import DiffusionExtension
from omni_rollout.diffusion.loop.forward import ForwardPasses

POISON, FATAL = 666, 667
predict = ForwardPasses._predict


def predict_or_fail(passes, rows):
    seeds = {row.run.job.settings.group_seed for row in rows}
    if FATAL in seeds:
        os._exit(1)
    if POISON in seeds:
        raise RuntimeError("this request is poisoned")
    return predict(passes, rows)


class Extension(DiffusionExtension):
    def ping(self):
        # Only a worker is pinged, so the tests' own process keeps the sound method.
        ForwardPasses._predict = predict_or_fail
        return super().ping()


ENGINE_OPTIONS = {"worker_extension_cls": f"{__name__}.Extension"}
