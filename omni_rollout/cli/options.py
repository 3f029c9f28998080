"""The arguments that several commands take."""

from typing import Annotated

import typer

Overrides = Annotated[list[str] | None, typer.Argument(help="Settings, as key=value.", show_default=False)]
Model = Annotated[str | None, typer.Option(help="A checkpoint's folder, or its name on the hub.")]
Config = Annotated[str | None, typer.Option(help="A YAML file, or a shipped recipe's name.")]
Lora = Annotated[
    str | None,
    typer.Option(
        help="An adapter: a safetensors file, a PEFT folder, or a checkpoint of verl-omni's. "
        "For Wan 2.2, transformer=PATH,transformer_2=PATH says which is which."
    ),
]
Replicas = Annotated[int, typer.Option(min=1, help="How many engines to run.")]
RayAddress = Annotated[str | None, typer.Option(help="A Ray cluster to use, instead of a local one.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the engines' logs.")]
