"""One line of a judgement: of a launch's config, of `doctor`, or of a rehearsal."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "warn", "FAIL"]
    topic: str
    message: str
    """Unless all is well, it ends by saying what to do."""
