"""Rehearsing a whole trainer, and reading its log."""

import re
import subprocess

STEPS = 3
MODEL, ACTOR, ROLLOUT = (f"actor_rollout_ref.{section}" for section in ("model", "actor", "rollout"))
FLOAT32 = [f"{ROLLOUT}.dtype=float32", f"+{ACTOR}.fsdp_config.mixed_precision={{param_dtype:fp32}}"]
BFLOAT16 = [f"{ACTOR}.fsdp_config.model_dtype=bfloat16"]
FSDP2 = [f"{ACTOR}.strategy=fsdp2"]


def rehearsed(python, folder, options, module, overrides):
    """The exit status and the log."""
    trainer = [python, "-m", module, *overrides]
    command = [python, "-m", "omni_rollout", "rehearse", f"--steps={STEPS}", *options, "--", *trainer]
    with (folder / "log").open("w") as log:
        status = subprocess.run(command, cwd=folder, stdout=log, stderr=log).returncode
    return status, (folder / "log").read_text(errors="replace")


def logged(log, metric):
    return [float(value) for value in re.findall(rf"{metric}:(?:np\.float\d+\()?([-+.\w]+)", log)]


def assert_trained(status, log, kind_of_sync):
    assert status == 0, log[-6000:]
    norms = logged(log, "actor/grad_norm")
    assert len(norms) == STEPS
    assert min(norms) > 0
    fingerprints = re.findall(rf"replica 0 sync: {kind_of_sync}, .* 0 missing, fingerprint (\w+)", log)
    assert len(set(fingerprints)) > STEPS, "each optimizer step must change the engine's weights"
    assert len(re.findall(r"replica 0 rollout: [1-9]\d* samples .* 0 failed", log)) >= STEPS
    assert "val-core" in log
    assert "does not know it" not in log
