"""The options that choose an engine, and `verifier bench-replicas`."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from verifier.cli.common import Json, emit, note, show_table

if TYPE_CHECKING:
    from verifier.engine.interface import EngineConfig, Scorer
    from verifier.models.profiles import ModelProfile

Engine = Annotated[
    str | None,
    typer.Option(
        "--engine",
        metavar="NAME",
        help="local (in this process), supervised (in a child that is restarted) or ray (on every GPU).",
    ),
]
RayAddress = Annotated[
    str | None,
    typer.Option("--ray-address", metavar="HOST:PORT", help="A Ray cluster's head. By default a local Ray."),
]
Replicas = Annotated[
    int | None, typer.Option("--replicas", min=1, help="For --engine ray. By default one for each GPU.")
]
WeightMemory = Annotated[
    str | None,
    typer.Option(
        "--weight-memory",
        metavar="SIZE",
        help="The most device memory that weights may take, such as 512MiB or 18GB. By default, what fits.",
    ),
]
Scales = Annotated[
    Literal["stored", "power-of-two"],
    typer.Option(
        "--fp8-scales",
        case_sensitive=False,
        help="Block FP8 weights as they are stored, or rounded again as vLLM does with DeepGEMM.",
    ),
]


def chosen_engine(
    model: "ModelProfile", engine: str | None, ray_address: str | None, replicas: int | None
) -> "Callable[[EngineConfig], Scorer]":
    """The three options as `Verifier`'s `engine` argument. With none of them, the engine is local."""
    from functools import partial

    from verifier.engine.factory import engine_factory
    from verifier.models.folder import verified_folder

    return engine_factory(
        engine or "local", partial(verified_folder, model), address=ray_address, replicas=replicas
    )


def bench_replicas(
    replicas: Annotated[
        list[int] | None,
        typer.Option(
            min=1, help="Repeat it for several. By default 8, doubling until they are under 90% busy."
        ),
    ] = None,
    seconds: Annotated[float, typer.Option(min=1, max=3600, help="How long each count is measured.")] = 10,
    as_json: Json = False,
) -> None:
    """Measure how many Ray replicas one process can keep busy. Scoring is stubbed to a fixed delay."""
    from verifier.bench.replicas import run_replica_benchmark

    report = run_replica_benchmark(replicas, seconds, announce=note)
    if as_json:
        return emit(asdict(report))
    typer.echo(f"{report.scoring}\n{report.tasks} on {report.cores} cores\n")
    return show_table(
        ("replicas", "busy", "tokens/s", "Tasks/s", "node's CPU", "node could feed"),
        *(
            (
                row.replicas,
                f"{row.busy_share:.1%}",
                f"{row.tokens_per_second:,.0f}",
                f"{row.tasks_per_second:,.1f}",
                f"{row.node_cpu_share:.0%}",
                f"{row.feedable_replicas:.1f}",
            )
            for row in report.rows
        ),
    )
