"""Where model families that were written for the first release import the errors from."""

from omni_rollout.base.errors import EngineError, InputError, RolloutError, UnavailableError, WeightSyncError

__all__ = ["EngineError", "InputError", "RolloutError", "UnavailableError", "WeightSyncError"]
