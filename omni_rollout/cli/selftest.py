"""`omni-rollout selftest`."""

import json
import platform
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_rollout.base.errors import InputError
from omni_rollout.cli.options import Overrides, Verbose
from omni_rollout.cli.quiet import quiet_libraries

REPORTED = ("omni-rollout", "vllm", "vllm-omni", "torch", "triton", "diffusers", "transformers", "peft", "ray")
TRAINERS = ("verl", "verl-omni")


def selftest(
    overrides: Overrides = None,
    config: Annotated[str | None, typer.Option(help="A recipe, or a whole verl-omni config, to test.")] = None,
    model: Annotated[str | None, typer.Option(help="The model to imitate, if not the config's.")] = None,
    out: Annotated[Path | None, typer.Option("--json", help="Also write a report to this file.")] = None,
    verbose: Verbose = False,
) -> None:
    """Test this machine's GPU with your settings, on two random blocks of your model's width. Nothing is downloaded."""
    quiet_libraries(verbose)

    import torch

    from omni_rollout.cli.ray_setup import ray_cluster
    from omni_rollout.files.recipes import compose, recipe_of
    from omni_rollout.selftest.suite import Result, run_suite
    from omni_rollout.selftest.trial import Trial, at_small_size
    from omni_rollout.tiny.two_blocks import build_two_blocks
    from omni_rollout.verl.following import follow_trainer
    from omni_rollout.verl.trainer_config import TrainerConfig

    given = TrainerConfig.read(whole := compose(config, overrides or ()), model)
    if not (path := given.model.get("path")):
        raise InputError("is needed: give --model, or a --config that names one", "model")
    if not given.is_diffusion:
        raise InputError("is for an autoregressive policy, and selftest covers diffusion models", "config")
    for finding in follow_trainer(given):
        print(f"As in the trainer's launch, {finding.message}.")
    recipe = recipe_of(whole, model)
    has_gpu, report = torch.accelerator.is_available(), {"machine": _machine(), "config": recipe, "checks": []}
    tested = recipe if has_gpu else recipe | {"rollout": at_small_size(recipe["rollout"])}
    trainer = {"micro_batch": given.actor("ppo_micro_batch_size_per_gpu"), "bypass_mode": given.bypasses}
    results: list[Result] = []

    def write_report() -> None:
        if out is not None:
            out.write_text(json.dumps(report | {"checks": [*map(asdict, results)]}, indent=2, default=str) + "\n")

    # Before the first check, and after each, so that a bad path costs no run and an interrupted run leaves its report.
    write_report()
    with tempfile.TemporaryDirectory(prefix="omni-rollout-selftest-") as scratch:
        trial = Trial(tested, build_two_blocks(str(path), Path(scratch), at_real_width=has_gpu), trainer)
        size = "at their real width" if has_gpu else "tiny, since there is no GPU"
        print(f"Two blocks like those of {path}, {size}, on {report['machine']['device']}.", flush=True)  # type: ignore[index]
        with ray_cluster(1, None, verbose):
            for result in run_suite(trial):
                results.append(result)
                write_report()
                print(f"{result.status}  {result.check:<10}  {' '.join(result.message.split())}", flush=True)
                if result.cure:
                    print(f"{'':18}{result.cure}.", flush=True)
    if any(result.status == "FAIL" for result in results):
        raise typer.Exit(1)


def _machine() -> dict[str, Any]:
    import torch

    from omni_rollout.base.devices import default_device
    from omni_rollout.verl.versions import installed

    device = default_device()
    name = getattr(torch.get_device_module(device), "get_device_name", lambda: device.type)()
    versions = {package: installed(package) for package in (*REPORTED, *TRAINERS)}
    versions |= {"python": platform.python_version(), "cuda": torch.version.cuda}
    return {"device": name, "system": platform.platform(), "versions": versions}
