"""Loaded into a trainer's processes, this makes exact mode take the window's steps on the engine's own blocks."""

from omni_rollout.diffusion.loop.running_job import RunningJob

RunningJob.is_exact = False
