"""Stored pickles import these from here."""

from omni_rollout.api.token_output import TokenChunk, TokenOutput

__all__ = ["TokenChunk", "TokenOutput"]
