"""vLLM's errors as the project's."""

import contextlib
from collections.abc import Iterator

from omni_rollout.base.errors import EngineError, InputError, RolloutError


@contextlib.contextmanager
def refusing(field: str) -> Iterator[None]:
    """Around upstream's reading of a caller's input, which raises errors of every type for a bad one."""
    try:
        yield
    except RolloutError:
        raise
    except Exception as error:
        raise InputError(str(error) or repr(error), getattr(error, "parameter", None) or field) from error


@contextlib.contextmanager
def engine_call(what: str) -> Iterator[None]:
    from vllm.exceptions import VLLMClientError

    try:
        yield
    except RolloutError:
        raise
    except VLLMClientError as error:
        raise InputError(str(error), getattr(error, "parameter", None)) from error
    except Exception as error:
        raise EngineError(f"{what} failed in the engine: {error!r}") from error
