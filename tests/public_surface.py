"""What a program can rely on, in the form of tests/fixtures/released.json."""

import inspect

import typer

EMPTY = inspect.Parameter.empty


def arguments_of(function):
    """`name` or `name=default` for each argument, with `*` before those that go by keyword only."""
    arguments = []
    for name, parameter in inspect.signature(function).parameters.items():
        if name == "self" or name.startswith("_") or parameter.kind is parameter.VAR_POSITIONAL:
            continue
        stars = {parameter.KEYWORD_ONLY: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        is_plain = isinstance(parameter.default, str | int | float | tuple | None)
        default = "" if parameter.default is EMPTY else f"={parameter.default!r}" if is_plain else "=..."
        arguments.append(stars if stars == "**" else stars + name + default)
    return arguments


def flags_of(app):
    return {
        name: [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
        for name, command in typer.main.get_command(app).commands.items()
    }


def routes_of(app):
    """Each route, and each field of its JSON body."""
    routes = []
    for path, methods in app.openapi()["paths"].items():
        for method, about in methods.items():
            schema = about.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            routes += [f"{method.upper()} {path} {field}".strip() for field in ("", *schema.get("properties", ()))]
    return routes
