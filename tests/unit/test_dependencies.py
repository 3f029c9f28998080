"""Installing the package must not move what verl-omni has capped, since pip would then go past the cap."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
SPECIFIERS = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize(("name", "version"), [("pyarrow", "19.0"), ("pyarrow", "24.0"), ("transformers", "5.14.1")])
def test_the_bounds_admit_what_verl_omni_installs(name, version):
    assert version in SPECIFIERS[name]
