"""`verifier bench-node`."""

from dataclasses import asdict
from typing import Annotated

import typer

from verifier.cli.common import DEFAULT_PROFILE, Device, Json, ModelDir, ProfileName, note
from verifier.cli.facts import present


def bench_node(
    profile: ProfileName = DEFAULT_PROFILE,
    tasks: Annotated[int, typer.Option(min=1, max=100_000)] = 96,
    tokens: Annotated[int, typer.Option(min=1, help="In each Task's prompt, and again in its output.")] = 512,
    in_flight: Annotated[int, typer.Option(min=1, help="Open rounds at once. Each lasts about 12 s.")] = 96,
    model_dir: ModelDir = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time the daemon over a devnet, idle and under load, beside its engine alone."""
    from verifier.bench.node import run_node_benchmark
    from verifier.cli.engines import chosen_engine
    from verifier.models.profiles import load_profile
    from verifier.task.pipeline import Verifier

    model = load_profile(profile)
    verifier = Verifier(
        model, model_dir=model_dir, device=device, engine=chosen_engine(model, "supervised", None, None)
    )
    present(asdict(run_node_benchmark(verifier, device, tasks, tokens, in_flight, note)), as_json)
