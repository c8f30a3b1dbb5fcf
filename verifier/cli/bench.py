"""`verifier bench`."""

from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.cli.common import Device, Json, ModelDir, OptionalProfile, emit, note, show_table
from verifier.cli.engines import Engine, RayAddress, Replicas
from verifier.engine.model.shapes import SHAPES
from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.bench.run import Report

SHAPE_HELP = (
    f"Random weights of this shape: {', '.join(SHAPES)}. By default qwen3-8b on CUDA, else smollm2-135m."
)
WORKLOAD_HELP = "chat, long-prompt, long-output, mixed or multi-turn. Repeat it for several. By default all."


def bench(
    shape: Annotated[str | None, typer.Option(metavar="NAME", help=SHAPE_HELP)] = None,
    profile: OptionalProfile = None,
    model: ModelDir = None,
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help=WORKLOAD_HELP)] = None,
    largest: Annotated[
        bool, typer.Option("--largest", help="Also time one Task that fills the context.")
    ] = False,
    transformers: Annotated[bool, typer.Option(help="Time plain transformers too.")] = True,
    repeats: Annotated[int, typer.Option(min=1, help="Each figure is the median of this many runs.")] = 3,
    device: Device = None,
    engine: Engine = None,
    ray_address: RayAddress = None,
    replicas: Replicas = None,
    as_json: Json = False,
) -> None:
    """Time Task bytes to finished result, beside plain transformers and the matmul floor."""
    from verifier.bench.workloads import NAMES

    if shape and profile:
        raise BadInput("--shape times random weights and --profile real ones; give one of them")
    if model and not profile:
        raise BadInput("--model is a copy of a Profile's model, so it needs --profile")
    if shape and shape.lower() not in SHAPES:
        raise BadInput(f"there is no shape {shape!r}; the shapes are {', '.join(SHAPES)}")
    workloads = dict.fromkeys(name.lower() for name in workload or NAMES)
    if unknown := workloads.keys() - set(NAMES):
        raise BadInput(f"there is no workload {min(unknown)!r}; the workloads are {', '.join(NAMES)}")

    from verifier.engine.factory import placed
    from verifier.engine.remote.replica import local_engine

    place = partial(placed, engine=engine or "local", address=ray_address, replicas=replicas)
    is_local = place(local_engine) is local_engine  # which also refuses a wrong choice before any timing

    from verifier.bench.run import run_benchmark
    from verifier.engine.device import choose_device
    from verifier.models.profiles import load_profile

    name = (
        profile or (shape or ("qwen3-8b" if choose_device(device).type == "cuda" else "smollm2-135m")).lower()
    )
    report = run_benchmark(
        load_profile(profile) if profile else SHAPES[name],
        workloads,
        model_dir=model,
        device=device,
        repeats=repeats,
        largest=largest,
        with_transformers=transformers,
        place=None if is_local else place,
        announce=note,
    )
    if as_json:
        emit({"model": name} | asdict(report))
    else:
        _show(name, report)


def _show(name: str, report: "Report") -> None:
    def beside(ours: float, other: float | None) -> tuple[str, str]:
        return (f"{other:,.0f}", f"{ours / other:.2f}x") if other else ("-", "-")

    threads = f", {report.threads} threads" if report.stack["device"] == "cpu" else ""
    where = f"{report.stack['processor']}{threads}, torch {report.stack['torch']}"
    show_table((f"{name}, {report.weights} weights, K = {report.top_k}; {where}",), ("",), header=False)
    if report.rows:
        show_table(
            ("tokens/s", "Tasks", "ours", "transformers", "ours is", "floor", "ours is"),
            *(
                (
                    row.workload,
                    row.tasks,
                    f"{row.ours:,.0f}",
                    *beside(row.ours, row.transformers),
                    *beside(row.ours, row.floor),
                )
                for row in report.rows
            ),
        )
        typer.echo()
    facts = [
        ("A 128-token Task", f"{report.small_task_ms:.1f} ms in the engine"),
        ("Host work", f"{report.host_us_per_token:.1f} µs a generated token"),
    ]
    if report.replicas > 1:
        facts.append(("Replicas", f"{report.replicas} for our rates; every other figure is one device's"))
    if turns := report.multi_turn:
        facts.append(
            ("Multi-turn", f"{turns.ours:,.0f} Task tokens/s, computing {turns.computed_share:.0%} of them")
        )
    if report.assessment_share is not None:
        facts.append(("Probes and draws", f"add {report.assessment_share:.1%} to chat"))
    if largest := report.largest:
        size = f"{largest.prompt_tokens:,} + {largest.output_tokens:,} tokens"
        facts.append(
            ("Largest Task", f"{size} in {largest.seconds:.1f} s, peak {largest.peak_bytes / 2**30:.1f} GiB")
        )
    show_table(*facts, header=False)
