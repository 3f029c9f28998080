"""A program that launches real engines under upstream's CUDA platform classes, with `meta` for the GPU.

A process has one platform, so test_cuda_rehearsal.py runs this in another. Only what asks the driver is replaced.
"""

import gc
import importlib.util
import json
import sys
import traceback
import types
import weakref
from pathlib import Path

import torch

KERNELS = ("vllm._C_stable_libtorch", "vllm.vllm_flash_attn._vllm_fa3_C", "fa3_fwd_interface")


def pretend():
    for kernels in KERNELS:
        sys.modules[kernels] = types.ModuleType(kernels)
    vars(sys.modules["fa3_fwd_interface"]).update(flash_attn_func=no_kernel, flash_attn_varlen_func=no_kernel)
    sys.modules["fa3_fwd_interface"].__spec__ = torch.__spec__
    for name in ("cutlass_scaled_mm_supports_fp8", "cutlass_scaled_mm_supports_block_fp8"):
        setattr(torch.ops._C, name, lambda capability: True)
    torch.ops._C.silu_and_mul = no_kernel
    properties = types.SimpleNamespace(name="NVIDIA H100", major=9, minor=0, total_memory=80 * 2**30)
    torch.cuda.get_device_properties = lambda *_: properties
    torch.accelerator.device_count = lambda: 1
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_name = lambda *_: properties.name
    torch.cuda.mem_get_info = lambda *_: (properties.total_memory,) * 2

    # Importing vllm chooses the platform, so its copy of NVML's bindings is replaced before that.
    third_party = sys.modules["vllm.third_party"] = types.ModuleType("vllm.third_party")
    third_party.__path__ = [str(Path(importlib.util.find_spec("vllm").origin).parent / "third_party")]
    spec = importlib.util.spec_from_file_location("vllm.third_party.pynvml", f"{third_party.__path__[0]}/pynvml.py")
    nvml = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(nvml)
    nvml.nvmlInit = nvml.nvmlShutdown = lambda: None
    nvml.nvmlDeviceGetCount = lambda: 1
    nvml.nvmlDeviceGetHandleByIndex = lambda index: index
    nvml.nvmlDeviceGetName = lambda handle: properties.name
    nvml.nvmlDeviceGetCudaComputeCapability = lambda handle: (9, 0)

    from vllm.platforms import current_platform
    from vllm_omni.diffusion.worker.diffusion_model_runner import DiffusionModelRunner
    from vllm_omni.platforms import current_omni_platform

    for platform in (type(current_platform), type(current_omni_platform)):
        platform.dist_backend = "gloo"
        platform.get_torch_device = staticmethod(lambda *_: torch.device("meta"))
        for name in ("set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"):
            setattr(platform, name, staticmethod(lambda *_: None))
        for name in ("get_current_memory_usage", "max_memory_allocated", "max_memory_reserved"):
            setattr(platform, name, staticmethod(lambda *_: 0))
    DiffusionModelRunner._initialize_generator = lambda *_: None

    from omni_rollout.diffusion.launching.warm_up import WarmUp
    from omni_rollout.pipelines.checkpoint import Checkpoint
    from omni_rollout.weights import checksums

    # The blocks are compiled, and no pass is made through them.
    WarmUp.plan = lambda *_: WarmUp([])
    checksums.to_host = lambda values: [0] * len(values)
    Checkpoint.tensors = lambda self, part: self.empty(part).state_dict().items()


def no_kernel(*_, **__):
    raise NotImplementedError("this needs a GPU")


def describe(worker):
    """Runs on the worker, as one of its methods."""
    from vllm_omni.diffusion.attention.layer import Attention
    from vllm_omni.platforms import current_omni_platform

    pipeline = worker.model_runner.pipeline
    transformer, reference = pipeline.transformer, pipeline.family.checkpoint.empty("transformer")
    attention = next(module for module in transformer.modules() if isinstance(module, Attention))
    linears = [f"transformer.{name}" for name, module in reference.named_modules() if type(module) is torch.nn.Linear]
    alive.update(pipeline.modules())
    return {
        "platform": type(current_omni_platform).__name__,
        "worker": next(kind.__name__ for kind in type(worker).__mro__ if "init_device" in vars(kind)),
        "attention": attention.attn_backend.get_name(),
        "devices": sorted({parameter.device.type for parameter in pipeline.parameters()}),
        "max_batch_tokens": worker.od_config.additional_config["omni_rollout"]["max_batch_tokens"],
        "compiled_blocks": sum("forward" in vars(module) for module in transformer.modules()),
        "parameters": [sum(p.numel() for p in model.parameters()) for model in (transformer, reference)],
        "no_place_for_a_lora": [name for name in linears if pipeline.loader.locate(name) is None],
        "exact_tensors_apart": exact_tensors_apart(pipeline),
    }


def exact_tensors_apart(pipeline):
    """The parameters of diffusers' module for which the engine has no memory to lend."""
    names = (f"transformer.{name}" for name, _ in pipeline.family.checkpoint.empty("transformer").named_parameters())
    return [name for name in names if pipeline.loader.tensor(name) is None]


def launch(name, model, rollout, folder):
    from omni_rollout.server.blocking import BlockingServer
    from omni_rollout.tiny.published import without_weights

    if not folder.exists():
        without_weights(name, folder)
    with BlockingServer(rollout, model | {"path": folder}) as server:
        return server.collective_rpc("describe")[0] | {"state": server.get_status()["state"]}


alive = weakref.WeakSet()


def main(scratch):
    pretend()

    from omni_rollout.diffusion import pipeline  # noqa: F401
    from omni_rollout.diffusion.extension import DiffusionExtension

    DiffusionExtension.describe = describe
    # A launch collects garbage many times, and would walk through every imported module each time.
    gc.freeze()
    found = {}
    for case, (name, model, rollout) in json.loads((scratch / "cases.json").read_text()).items():
        try:
            found[case] = launch(name, model, rollout, scratch / name)
            gc.collect()
            found[case]["modules_left"] = len(alive)
        except Exception:
            found[case] = {"error": traceback.format_exc()}
    (scratch / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
