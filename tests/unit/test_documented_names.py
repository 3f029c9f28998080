"""Programs keep working: each name, method and route that the manual shows is there."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest

import omni_rollout
from omni_rollout.http.app import build_pool_app
from tests.unit.pool.fakes import fake_pool

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
NOT_MODULES = ("omni_rollout.families", "omni_rollout.server.figures")
"""An entry point's group, and a logger."""


def programs(page):
    return [ast.parse(block) for block in re.findall(r"(?s)```python\n(.*?)```", page.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_imports_or_names_exists_and_takes_the_arguments_shown(page):
    nodes = [node for program in programs(page) for node in ast.walk(program)]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("omni_rollout")]
    found = {
        alias.name: pkgutil.resolve_name(f"{node.module}:{alias.name}") for node in imports for alias in node.names
    }
    for call in nodes:
        if isinstance(call, ast.Call) and getattr(call.func, "id", None) in found:
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            inspect.signature(found[call.func.id]).bind_partial(*call.args, **keywords)
    for name in re.findall(r"`(omni_rollout(?:\.\w+)+)", page.read_text()):
        assert name in NOT_MODULES or pkgutil.resolve_name(name)


@pytest.mark.parametrize(
    ("page", "kind"), [("server.md", "RolloutServer"), ("tokens.md", "RolloutServer"), ("pool.md", "RolloutPool")]
)
def test_each_method_in_a_table_has_the_arguments_and_the_defaults_shown(page, kind):
    first_cells = re.findall(r"(?m)^\| (`.*?) \|", (DOCS / "reference" / page).read_text())
    methods = [found for cell in first_cells for found in re.findall(r"`(\w+)\((.*?)\)`", cell) if found[0] != "choose"]
    assert len(methods) > 4
    for name, arguments in methods:
        parameters = inspect.signature(getattr(getattr(omni_rollout, kind), name)).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        for argument, default in re.findall(r"(\w+)(?:=([^,]+))?", arguments):
            assert argument in parameters or takes_any, (name, argument)
            if default not in ("", "..."):
                assert repr(parameters[argument].default) == default, (name, argument)


def test_each_route_of_the_service_is_served():
    with fake_pool() as (pool, _):
        served = build_pool_app(pool, None, 1, 1).openapi()["paths"]
    rows = re.findall(r"(?m)^\| `(GET|POST) (.*?) \|", (DOCS / "reference/http.md").read_text())
    routes = [(method.lower(), path) for method, cell in rows for path in re.findall(r"/[\w/]+", cell)]
    assert len(routes) > 15
    assert [(method, path) for method, path in routes if method not in served.get(path, ())] == []
