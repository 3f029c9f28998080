"""Write the reference's tables from the code. With --check, change nothing, and fail if one is out of date."""

import ast
import inspect
import itertools
import json
import pkgutil
import re
import sys
from pathlib import Path

import typer

from omni_rollout.cli.main import app
from omni_rollout.cli.prompt_options import FLAGS as PROMPT_FLAGS

REGION = re.compile(r"(<!-- table: (\S+) -->\n).*?(<!-- end -->)", re.S)


def table(head: list[str], rows: list[list[str]]) -> str:
    cells = [head, *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    lines = [f"| {' | '.join(row)} |\n" for row in cells]
    return "".join([lines[0], "|---" * len(head) + "|\n", *lines[1:]])


def shown(default: object) -> str:
    if default is None or default in ({}, [], ()):
        return ""
    return f"`{default if isinstance(default, str | Path) else json.dumps(default)}`"


def keys(name: str) -> str:
    """The fields that this class itself declares, each with the docstring that follows it."""
    model = pkgutil.resolve_name(name)
    body, rows = ast.parse(inspect.getsource(model)).body[0].body, []
    for node, after in itertools.pairwise([*body, None]):
        if isinstance(node, ast.AnnAssign) and (field := model.model_fields.get(node.target.id)):
            if not isinstance(after, ast.Expr):
                sys.exit(f"{name}.{node.target.id} has no docstring")
            default = None if field.is_required() or field.default_factory else field.default
            rows.append([f"`{node.target.id}`", shown(default), " ".join(after.value.value.split())])
    return table(["Key", "Default", "Meaning"], rows)


def spelling(parameter) -> str:
    is_flag = parameter.opts[0].startswith("-")
    return ", ".join([*parameter.opts, *parameter.secondary_opts]) if is_flag else parameter.name.upper()


def is_explained_elsewhere(parameter, seen: set[tuple[str, str]]) -> bool:
    return parameter.name in PROMPT_FLAGS or (parameter.name, parameter.help) in seen


def commands() -> str:
    sections, seen = [], set()
    for name, command in typer.main.get_command(app).commands.items():
        rows = [
            [
                f"`{spelling(each)}`",
                shown(getattr(each.default, "value", each.default) or None),
                each.help or "",
            ]
            for each in command.params
            if not is_explained_elsewhere(each, seen)
        ]
        arguments = table(["Argument", "Default", "Meaning"], rows) if rows else ""
        shared = ", ".join(f"`{spelling(each)}`" for each in command.params if (each.name, each.help) in seen)
        notes = [command.help]
        if shared:
            notes.append(f"It also takes {shared}.")
        if any(each.name in PROMPT_FLAGS for each in command.params):
            notes.append("It takes [a prompt file's options](prompt-files.md#options).")
        seen |= {(each.name, each.help) for each in command.params if each.name not in PROMPT_FLAGS}
        sections.append(f"### {name}\n\n{' '.join(notes)}\n\n{arguments}")
    return "\n".join(sections)


def main() -> None:
    stale = []
    for page in sorted(Path(__file__).parent.rglob("*.md")):
        old = page.read_text(encoding="utf-8")
        new = REGION.sub(lambda m: m[1] + (commands() if m[2] == "commands" else keys(m[2])) + m[3], old)
        if new != old and "--check" in sys.argv:
            stale.append(page.name)
        elif new != old:
            page.write_text(new, encoding="utf-8")
    if stale:
        sys.exit(f"The tables in {', '.join(stale)} are out of date; run make docs")


if __name__ == "__main__":
    main()
