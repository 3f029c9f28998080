"""The rules for a trainer's config. The launch, the replica, `doctor` and `rehearse` all judge by these."""

from collections.abc import Iterator
from dataclasses import replace

from omni_rollout.base.findings import Finding
from omni_rollout.base.upstream import installed
from omni_rollout.diffusion.launching.engine_options import idle_options
from omni_rollout.diffusion.launching.refusals import check_family
from omni_rollout.diffusion.launching.trainer_requests import check_trainer_requests
from omni_rollout.verl.rules.agreement import disagreements
from omni_rollout.verl.rules.exactness import judge_exactness
from omni_rollout.verl.rules.keys import judge_keys
from omni_rollout.verl.rules.trainer_faults import trainer_faults
from omni_rollout.verl.trainer_config import TrainerConfig
from omni_rollout.verl.versions import TRIED

UNWATCHED = "the trainer will not log how far its log-probs are from ours; set rollout.calculate_log_probs=true"


def judge_engine(trainer: TrainerConfig) -> Iterator[Finding]:
    """Raises what a replica's own launch would raise. It imports the engine, which takes a while."""
    config = trainer.server
    if not trainer.is_diffusion:
        from omni_rollout.tokens import launch as of_tokens

        # vLLM would look for the checkpoint, which the trainer may not have fetched yet.
        of_tokens.engine_arguments(replace(config, model=config.model.model_copy(update={"path": "."})))
        return

    from omni_rollout.diffusion.launching import launch as of_diffusion

    of_diffusion.engine_arguments(config, config.model.path, {})
    if trainer.family is not None:
        check_family(trainer.family, config)
    check_trainer_requests(config, trainer.family)
    for message in idle_options(config.engine_overrides):
        yield Finding("warn", "config", message)


def judge_trainer(trainer: TrainerConfig) -> Iterator[Finding]:
    """All that an engine cannot know by itself."""
    yield from (Finding("FAIL", "config", message) for message in disagreements(trainer))
    # These were seen in one release. Another may have mended them, and otherwise fails by itself.
    is_certain = installed("verl-omni") in (None, TRIED)
    yield from (Finding("FAIL" if is_certain else "warn", "config", fault) for fault in trainer_faults(trainer))
    yield from judge_exactness(trainer)
    yield from judge_keys(trainer.rollout)
    if trainer.has_log_probs and not trainer.bypasses and trainer.rollout.get("calculate_log_probs") is False:
        yield Finding("warn", "config", UNWATCHED)
