"""Judging a trainer's whole config, before Ray starts and any GPU is taken."""

import logging
from collections.abc import Iterable

from omegaconf import DictConfig

from omni_rollout.base.errors import InputError
from omni_rollout.base.findings import Finding
from omni_rollout.base.quiet import kept_log_levels, show_warnings
from omni_rollout.pipelines.storage.hub import architecture_on_the_hub, is_hub_name
from omni_rollout.verl.following import follow_trainer
from omni_rollout.verl.rules import judge_engine, judge_trainer
from omni_rollout.verl.trainer_config import TrainerConfig
from omni_rollout.verl.versions import misfits
from omni_rollout.verl.whole_config import setting

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)


def prepare_launch(whole: DictConfig) -> None:
    """Change the config as `follow_trainer` does, and raise unless it is sound."""
    show_warnings()
    with kept_log_levels():
        findings = judge_launch(whole, may_ask_the_hub=True)
    enforce([*findings, *(Finding("warn", "versions", misfit) for misfit in misfits())])


def judge_launch(
    whole: DictConfig, path: str | None = None, architecture: str | None = None, may_ask_the_hub: bool = False
) -> list[Finding]:
    """It changes `whole` as the launch does. `path` and `architecture` are those of `TrainerConfig.read`."""
    if setting(whole, "algorithm.sample_source") == "offline":
        return [Finding("ok", "config", "it trains on stored samples, and launches no engine")]
    given = TrainerConfig.read(whole, path, architecture)
    if may_ask_the_hub and given.is_diffusion and not given.architecture and is_hub_name(given.server.model.path):
        architecture = architecture_on_the_hub(given.server.model.path)
        given = TrainerConfig.read(whole, path, architecture)
    findings = follow_trainer(given)
    trainer = TrainerConfig.read(whole, path, architecture)
    findings += [*judge_engine(trainer), *judge_trainer(trainer)]
    if all(finding.level != "FAIL" for finding in findings):
        findings.append(Finding("ok", "config", _summary(trainer)))
    return findings


def enforce(findings: Iterable[Finding]) -> None:
    """Log them, and raise the failures together."""
    failures = []
    for finding in findings:
        if finding.level == "FAIL":
            failures.append(finding.message)
        else:
            logger.log(logging.WARNING if finding.level == "warn" else logging.INFO, "%s", finding.message)
    if failures:
        raise InputError("\n- ".join(["rollout.name=omni_rollout cannot train with this config:", *failures]))


def _summary(trainer: TrainerConfig) -> str:
    dtype = trainer.server.rollout.dtype
    if not trainer.is_diffusion:
        return f"token rollouts in {dtype}"
    settings = trainer.settings
    return f"{settings.algorithm}, {settings.height}x{settings.width} in {settings.num_inference_steps} steps, {dtype}"
