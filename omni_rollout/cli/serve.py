"""`omni-rollout serve`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from omni_rollout.cli.options import Config, Lora, Model, Overrides, RayAddress, Replicas, Verbose
from omni_rollout.cli.quiet import quiet_libraries


def serve(
    overrides: Overrides = None,
    model: Model = None,
    config: Config = None,
    lora: Lora = None,
    host: Annotated[str, typer.Option(help="Any address but loopback needs an API key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="OMNI_ROLLOUT_API_KEY", help="Guards every route but /health.")
    ] = None,
    weights_dir: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="The only folder that updates may name.")
    ] = None,
    replicas: Replicas = 1,
    ray_address: RayAddress = None,
    backfill: Annotated[bool, typer.Option("--backfill", help="Keep a spare engine for when retries run out.")] = False,
    max_staleness: Annotated[
        int | None, typer.Option(min=0, help="Begin a sample again if it is more versions behind than this.")
    ] = None,
    max_body_mb: Annotated[int, typer.Option(min=1, help="The largest request body, in MiB.")] = 256,
    max_samples: Annotated[int, typer.Option(min=1, help="The most samples in one request.")] = 256,
    max_queued: Annotated[int, typer.Option(min=1, help="The most samples in all open requests.")] = 4096,
    drain_seconds: Annotated[int, typer.Option(min=0, help="How long open requests get after SIGTERM.")] = 120,
    render_only: Annotated[
        bool, typer.Option("--render-only", help="Only render a token policy's requests: no weights, no GPU.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Serve rollouts over HTTP, for trainers that do not use Ray."""
    quiet_libraries(verbose)

    from omni_rollout.base import upstream
    from omni_rollout.base.errors import InputError
    from omni_rollout.files.recipes import load_recipe
    from omni_rollout.routes.service import Service

    recipe = load_recipe(config, overrides or (), model, lora)
    if not recipe["model"].get("path"):
        raise InputError("is needed, unless --config names a model", "--model")

    with Service(host, port, api_key, max_body_mb * 2**20, drain_seconds) as service:

        def announce() -> None:
            print(f"Serving on {service.url}", flush=True)

        if render_only:
            upstream.require("An autoregressive policy", "--render-only")
            from omni_rollout.tokens.render_app import build_render_app

            service.run(build_render_app(recipe["rollout"], recipe["model"]), announce)
            return

        from omni_rollout.cli.ray_setup import ray_cluster
        from omni_rollout.http.app import build_pool_app
        from omni_rollout.pool.pool import RolloutPool

        options: dict[str, Any] = {"backfill": backfill, "max_staleness": max_staleness, "api_key": api_key}
        pool = RolloutPool(recipe["rollout"], recipe["model"], replicas, **options)
        with ray_cluster(replicas + backfill, ray_address, verbose), pool:
            # Paused work could never finish, since a draining service takes no call to resume it.
            service.run(build_pool_app(pool, weights_dir, max_samples, max_queued), announce, pool.resume_async)
