"""Which releases of verl and peft go with verl-omni."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from omni_rollout.base.findings import Finding
from omni_rollout.base.upstream import installed

TRIED = "0.2.0rc1"
READ = "0.3"
"""The release whose files were read. No trainer of it has been run."""
NEEDS = {
    "peft": ("==0.20.*", "from 0.21 on, its first LoRA sync collects 0 parameters"),
    "verl": ("==0.9.0.dev0", "it imports only with the commit that it pins"),
}


def standing() -> Finding | None:
    """How much is known of the installed verl-omni."""
    if (version := installed("verl-omni")) is None:
        return None
    if version == TRIED:
        return Finding("ok", "versions", f"verl-omni {version} has been run whole with this engine")
    is_read = SpecifierSet(f"=={READ}.*").contains(version, prereleases=True)
    known = "has only been read, and never run" if is_read else "has been neither run nor read"
    return Finding("warn", "versions", f"verl-omni {version} {known} with this engine; rehearse your script first")


def reports_length() -> bool:
    """Whether verl's own servers tell a response that was cut off from one that ended."""
    return Version(installed("verl") or "0") > Version("0.9.1")


def misfits() -> Iterator[str]:
    """Of a verl-omni that has not been tried, nothing is known."""
    if installed("verl-omni") != TRIED:
        return
    for package, (wanted, reason) in NEEDS.items():
        version = installed(package)
        if version is None or not SpecifierSet(wanted).contains(version, prereleases=True):
            cure = f"run uv pip install '{package}{wanted}'" if package == "peft" else "see docs/guide/verl-omni.md"
            yield f"verl-omni {TRIED} needs {package}{wanted} and has {version}: {reason}; {cure}"
