"""What `doctor` checks. Each check yields lines of its report."""

from collections.abc import Callable, Iterable

from omni_rollout.base.errors import RolloutError
from omni_rollout.base.findings import Finding


def findings_of(topic: str, check: Callable[[], Iterable[Finding]]) -> list[Finding]:
    """A broken installation can raise anything, and the other checks still run."""
    try:
        return list(check())
    except RolloutError as error:
        return [Finding("FAIL", topic, str(error))]
    except Exception as error:
        return [Finding("FAIL", topic, f"{error!r}; mend any fault above, or install into a fresh environment with uv")]


def show(findings: Iterable[Finding]) -> bool:
    """Print each as it comes. Returns whether none is a failure."""
    is_well = True
    for finding in findings:
        print(f"{finding.level:<4}  {finding.topic:<13}  {' '.join(finding.message.split())}", flush=True)
        is_well &= finding.level != "FAIL"
    return is_well
