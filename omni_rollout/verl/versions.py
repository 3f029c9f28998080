"""Which releases of verl and peft go with verl-omni."""

from collections.abc import Iterator

from packaging.specifiers import SpecifierSet

from omni_rollout.base.upstream import installed

TRIED = "0.2.0rc1"
NEEDS = {
    "peft": ("==0.20.*", "from 0.21 on, its first LoRA sync collects 0 parameters"),
    "verl": ("==0.9.0.dev0", "it imports only with the commit that it pins"),
}


def misfits() -> Iterator[str]:
    """Of a verl-omni that has not been tried, nothing is known."""
    if installed("verl-omni") != TRIED:
        return
    for package, (wanted, reason) in NEEDS.items():
        version = installed(package)
        if version is None or not SpecifierSet(wanted).contains(version, prereleases=True):
            cure = f"run uv pip install '{package}{wanted}'" if package == "peft" else "see docs/guide/verl-omni.md"
            yield f"verl-omni {TRIED} needs {package}{wanted} and has {version}: {reason}; {cure}"
