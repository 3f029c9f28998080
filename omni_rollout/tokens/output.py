"""Stored data needs this path: the first release's pickles of an aborted output, with its partial state, name it."""

from omni_rollout.api.token_output import TokenOutput

__all__ = ["TokenOutput"]
