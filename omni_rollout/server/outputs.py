"""Stored pickles import these from here."""

from omni_rollout.api.outputs import DiffusionOutput, GroupOutput

__all__ = ["DiffusionOutput", "GroupOutput"]
