"""What a token request returns."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass
class TokenOutput:
    token_ids: list[int]
    log_probs: list[float] | None = None
    stop_reason: Literal["completed", "aborted"] = "completed"
    num_preempted: int = 0
    extra_fields: dict[str, Any] = field(default_factory=dict)
    request_id: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """The sampling settings with every default filled in."""

    @property
    def policy_version(self) -> int:
        """The version of the weights that wrote the last token."""
        return self.extra_fields["policy_version"]
