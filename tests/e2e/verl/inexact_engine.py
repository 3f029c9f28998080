"""Loaded into a trainer's processes, this makes exact mode take the window's steps on the engine's own blocks."""

RunningJob.is_exact = False
