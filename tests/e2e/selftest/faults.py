"""A worker on which each thing that the self-test checks can be broken, one at a time."""

import time
from unittest import mock

from omni_rollout.diffusion.model import exact, fast_steps
from omni_rollout.selftest.extension import SelftestExtension
from omni_rollout.weights import lora


class Breakable(SelftestExtension):
    def break_one(self, name):
        pipeline = self.model_runner.pipeline
        predict, family = pipeline.family.predict, pipeline.family
        self.fault = mock.patch.object(
            *{
                "rollout": (family, "predict", lambda *inputs: 1.2 * predict(*inputs)),
                "LoRA sync": (lora, "_add_in_place", lambda *_: None),
                "full sync": (pipeline.loader, "write", lambda tensors: None),
                "sleep": (pipeline.sleeper, "sleep", lambda: None),
                "exactness": (exact, "_as_peft_does", lambda terms: lambda *_: None),
                "fast steps": (fast_steps, "fp8_linear", lambda x, weight, bias=None: -30 * (x @ weight.T.to(x))),
                "speed": (family, "predict", lambda *inputs: time.sleep(0.2) or predict(*inputs)),
            }[name]
        )
        self.fault.start()

    def mend(self):
        self.fault.stop()
