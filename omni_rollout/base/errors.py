"""The errors that the project raises on purpose."""

import difflib
from collections.abc import Iterable

NOUNS = {"image": "images", "audio": "clips", "video": "videos"}
"""What messages call several items of each kind of media."""


class RolloutError(Exception):
    """The base of them all. `field` names the input at fault, where there is one."""

    attempts: int | None = None
    """Set where a service has already tried this often, and given up."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {self.args[0]}" if self.field else str(self.args[0])


class InputError(RolloutError):
    """A caller's mistake. Sending the same thing again cannot help."""


class UnavailableError(RolloutError):
    """The server cannot do this in its present state."""


class EngineError(RolloutError):
    """The engine failed, died or gave a result that cannot be trusted."""


class WeightSyncError(RolloutError):
    """A weight update was not applied whole."""

    changed_nothing = False


class UpdateRefused(WeightSyncError):
    """A weight update was found wrong before it changed anything."""

    changed_nothing = True


class TransferFailed(WeightSyncError):
    """An update did not arrive, or not as it was sent. Sending it again may help."""

    def __init__(self, message: str, field: str | None = None, changed_nothing: bool = False) -> None:
        super().__init__(message, field)
        self.changed_nothing = changed_nothing


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A suffix for a message about an unknown name."""
    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {nearest[0]!r}?" if nearest else ""
