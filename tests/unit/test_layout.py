"""`make lint` checks which room may import which."""

import ast
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_two_classes_share_a_name():
    files = {file.resolve() for folder in ("omni_rollout", "pipelines") for file in (ROOT / folder).rglob("*.py")}
    nodes = (node for file in files for node in ast.walk(ast.parse(file.read_bytes())))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert names["Family"] == 1
    assert [name for name, count in names.items() if count > 1] == []
