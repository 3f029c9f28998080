"""What a launch changes in a trainer's config, so that the user need change only `rollout.name`."""

from omegaconf import OmegaConf

from omni_rollout.base.findings import Finding
from omni_rollout.verl.batches import OLD_LOG_PROBS
from omni_rollout.verl.rules.exactness import obstacles
from omni_rollout.verl.trainer_config import TrainerConfig
from omni_rollout.verl.whole_config import OPTIONS, ROLLOUT, setting


def follow_trainer(trainer: TrainerConfig) -> list[Finding]:
    """Changes `trainer.whole` in place. Nothing that it sets changes what the trainer optimizes."""
    whole, changes, findings = trainer.whole, dict[str, object](), []
    if "actor_rollout_ref" not in whole or not trainer.has_log_probs:
        return []
    # A diffusion rollout has them anyway, and with them the trainer logs the gap.
    if trainer.bypasses or (trainer.is_diffusion and trainer.settings.has_window and trainer.settings.takes_noise):
        changes[f"{ROLLOUT}.calculate_log_probs"] = True

    rows = trainer.actor("ppo_micro_batch_size_per_gpu")
    asked = trainer.server.options.exact_batch
    is_needed = not asked and trainer.bypasses and trainer.is_half_precision and not any(obstacles(trainer))
    if rows and (is_needed or asked == rows):
        changes[f"{OPTIONS}.exact_batch"] = rows
        line = f"exact mode is on, with the actor's micro-batch of {rows} and its attention"
        if is_needed:
            line += ", since bypass_mode needs the trainer's own log-probs"
        if (theirs := setting(whole, OLD_LOG_PROBS)) not in (None, rows):
            changes[OLD_LOG_PROBS] = rows
            line += f"; rollout.log_prob_micro_batch_size_per_gpu goes from {theirs} to {rows} with it"
        findings.append(Finding("ok", "config", line))

    for key, value in changes.items():
        if setting(whole, key) != value:
            OmegaConf.update(whole, key, value, force_add=True)
    return findings
