"""A rollout config as the command line of `vllm serve`, read by the engine's own parser."""

import argparse
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from omni_rollout.base.errors import InputError, did_you_mean

FIELD = "engine_kwargs.vllm_omni"


def to_command_line(options: Mapping[str, Any], parser: argparse.ArgumentParser) -> list[str]:
    """None leaves an option at the parser's default."""
    actions = {flag: action for action in parser._actions for flag in action.option_strings}
    line: list[str] = []
    for key, value in options.items():
        flag = "--" + key.replace("_", "-")
        if value is None:
            continue
        if flag not in actions:
            known = [flag[2:].replace("-", "_") for flag in actions]
            raise InputError(f"the engine has no such option{did_you_mean(key, known)}", f"{FIELD}.{key}")
        if actions[flag].nargs == 0:
            if not isinstance(value, bool):
                raise InputError(f"must be true or false (got {value!r:.80})", f"{FIELD}.{key}")
            opposite = f"--no-{flag[2:]}"
            line += [flag] if value else [opposite] if opposite in actions else []
        elif isinstance(value, list) and actions[flag].nargs in ("*", "+"):
            line += [flag, *map(_word, value)] if value else []
        else:
            # Joined, so that a value may begin with a dash.
            line.append(f"{flag}={_word(value)}")
    return line


def parse_command_line(parser: argparse.ArgumentParser, line: list[str], *inner: argparse.ArgumentParser) -> Any:
    """`inner` lists the subcommands' parsers. All of them raise rather than exit."""

    def refuse(message: str) -> NoReturn:
        raise InputError(message, FIELD)

    for each in (parser, *inner):
        each.error = refuse  # type: ignore[method-assign]
    return parser.parse_args(line)


def refuse_changes(
    fixed: Mapping[str, tuple[Any, str]], settings: Mapping[str, Any], prefix: str = f"{FIELD}."
) -> None:
    """`fixed` holds the one value that each dotted key may be set to, and the reason."""
    for key, (allowed, reason) in fixed.items():
        section, _, name = key.rpartition(".")
        value = ((settings.get(section) or {}) if section else settings).get(name)
        if value not in (None, allowed):
            raise InputError(f"cannot be {value!r:.60}: {reason}", prefix + key)


def _word(value: Any) -> str:
    return json.dumps(value) if isinstance(value, dict | list | bool) else str(value)
