"""`verifier bench`."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.cli.common import Device, Json, ModelDir, OptionalProfile, emit, note, show_table
from verifier.cli.engines import Engine, RayAddress, Replicas
from verifier.engine.model.shapes import SHAPES
from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.bench.report import Report, Row

SHAPE_HELP = (
    f"Random weights of this shape: {', '.join(SHAPES)}. By default qwen3-8b on CUDA, else smollm2-135m."
)
WORKLOAD_HELP = "chat, long-prompt, long-output, mixed or multi-turn. Repeat it for several. By default all."
AGAINST_HELP = "Also time a vLLM server of the Profile's model, called as the reference verifier calls it."
STREAMING_HELP = "Also time an engine that keeps at most this much of the weights, and streams the rest."
RIVALS = {
    "transformers": "transformers (ours is)",
    "floor": "floor (ours is)",
    "vllm": "vLLM (ours is)",
    "streamed": "streamed (of resident)",
}


def bench(
    shape: Annotated[str | None, typer.Option(metavar="NAME", help=SHAPE_HELP)] = None,
    profile: OptionalProfile = None,
    model: ModelDir = None,
    workload: Annotated[list[str] | None, typer.Option(metavar="NAME", help=WORKLOAD_HELP)] = None,
    largest: Annotated[
        bool, typer.Option("--largest", help="Also time one Task that fills the context.")
    ] = False,
    transformers: Annotated[bool, typer.Option(help="Time transformers too.")] = True,
    repeats: Annotated[int, typer.Option(min=1, help="Each figure is the median of this many turns.")] = 5,
    against: Annotated[str | None, typer.Option(metavar="URL", help=AGAINST_HELP)] = None,
    concurrency: Annotated[int, typer.Option(min=1, help="Calls in flight to that server.")] = 1,
    weight_memory: Annotated[str | None, typer.Option(metavar="SIZE", help=STREAMING_HELP)] = None,
    device: Device = None,
    engine: Engine = None,
    ray_address: RayAddress = None,
    replicas: Replicas = None,
    as_json: Json = False,
) -> None:
    """Time Task bytes to finished result, beside transformers and the matmul floor."""
    from verifier.bench.workloads import NAMES

    if shape and profile:
        raise BadInput("--shape times random weights and --profile real ones; give one of them")
    if model and not profile:
        raise BadInput("--model is a copy of a Profile's model, so it needs --profile")
    if against and not profile:
        raise BadInput("--against compares values with a server's, so it needs the model's --profile")
    if concurrency > 1 and not against:
        raise BadInput("--concurrency is for the server of --against")
    if shape and shape.lower() not in SHAPES:
        raise BadInput(f"there is no shape {shape!r}; the shapes are {', '.join(SHAPES)}")
    workloads = dict.fromkeys(name.lower() for name in workload or NAMES)
    if unknown := workloads.keys() - set(NAMES):
        raise BadInput(f"there is no workload {min(unknown)!r}; the workloads are {', '.join(NAMES)}")

    from verifier.engine.factory import placed
    from verifier.engine.remote.replica import local_engine

    place = partial(placed, engine=engine or "local", address=ray_address, replicas=replicas)
    is_local = place(local_engine) is local_engine  # which also refuses a wrong choice before any timing

    from verifier.bench.run import Options, run_benchmark
    from verifier.engine.device import choose_device
    from verifier.engine.sizes import parse_size
    from verifier.models.profiles import load_profile

    on_gpu = choose_device(device).type == "cuda"
    if weight_memory and not (profile or on_gpu):
        raise BadInput("a CPU streams weights from their files, so there --weight-memory needs --profile")
    name = profile or (shape or ("qwen3-8b" if on_gpu else "smollm2-135m")).lower()
    options = Options(
        list(workloads),
        model_dir=model,
        device=device,
        repeats=repeats,
        largest=largest,
        with_transformers=transformers,
        against=against,
        concurrency=concurrency,
        weight_memory=parse_size(weight_memory) if weight_memory else None,
        place=None if is_local else place,
    )
    report = run_benchmark(load_profile(profile) if profile else SHAPES[name], options, note)
    if as_json:
        emit({"model": name} | asdict(report))
    else:
        _show(name, report)
    if report.streaming and not report.streaming.same_roots:
        raise typer.Exit(1)


def _show(name: str, report: "Report") -> None:
    threads = f", {report.threads} threads" if report.stack["device"] == "cpu" else ""
    where = f"{report.stack['processor']}{threads}, torch {report.stack['torch']}"
    show_table((f"{name}, {report.weights} weights, K = {report.top_k}; {where}",), ("",), header=False)
    if report.rows:
        rivals = [rival for rival in RIVALS if rival in report.rows[0].ratios]

        def cells(row: "Row") -> tuple[object, ...]:
            beside = (f"{getattr(row, rival):,.0f} ({row.ratios[rival]:.2f}x)" for rival in rivals)
            return row.workload, row.tasks, f"{row.ours:,.0f}", *beside

        show_table(("tokens/s", "Tasks", "ours", *map(RIVALS.get, rivals)), *map(cells, report.rows))
        typer.echo()
    show_table(*_rivals_facts(report), *_own_facts(report), header=False)


def _rivals_facts(report: "Report") -> Iterator[tuple[str, str]]:
    from verifier.engine.sizes import size_text

    if setup := report.transformers_setup:
        sizes = ", ".join(f"{size:,}" if size > 1 else "one Task" for size in setup.batch_tokens.values())
        scaled = f"; {setup.layers} layers, scaled to {setup.model_layers}"
        yield (
            "Transformers",
            f"{setup.dtype}; batches of {sizes}" + scaled * (setup.layers < setup.model_layers),
        )
    if report.floor_libraries:
        yield "Floor", ", ".join(report.floor_libraries)
    if against := report.against:
        apart = f"{against.mean_difference:.3f} on average and {against.largest_difference:.3f} at most"
        yield "vLLM", f"{against.version}, {against.concurrency} at a time"
        yield "Its values", f"differ by {apart}; {against.top_k_overlap:.1%} of the top K are shared"
    if streaming := report.streaming:
        sizes = f"{size_text(streaming.streamed_bytes)}, with {size_text(streaming.resident_bytes)} kept"
        yield "Streamed", f"{sizes}; the value roots {'are the same' if streaming.same_roots else 'DIFFER'}"


def _own_facts(report: "Report") -> Iterator[tuple[str, str]]:
    yield "A 128-token Task", f"{report.small_task_ms:.1f} ms in the engine"
    yield "Host work", f"{report.host_us_per_token:.1f} µs a generated token"
    if report.replicas > 1:
        yield "Replicas", f"{report.replicas} for our rates; every other figure is one device's"
    if turns := report.multi_turn:
        yield "Multi-turn", f"{turns.ours:,.0f} Task tokens/s, computing {turns.computed_share:.0%} of them"
    if report.assessment_share is not None:
        yield "Probes and draws", f"add {report.assessment_share:.1%} to chat"
    for sampler, cost in report.seed_replay.items():
        yield f"Seed replay, {sampler}", f"adds {cost.share:.1%} to chat, {cost.ms:.1f} ms a Task"
    if largest := report.largest:
        size = f"{largest.prompt_tokens:,} + {largest.output_tokens:,} tokens"
        yield "Largest Task", f"{size} in {largest.seconds:.1f} s, peak {largest.peak_bytes / 2**30:.1f} GiB"
