"""`verifier bench-streaming`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from verifier.cli.common import Device, Json, emit, note, show_table
from verifier.engine.model.shapes import SHAPES


def bench_streaming(
    folder: Annotated[Path, typer.Argument(help="Where the checkpoint is kept. The 27B's takes 31 GB.")],
    shape: Annotated[str, typer.Option(metavar="NAME", help=f"{', '.join(SHAPES)}.")] = "qwen3.8-27b-fp8",
    weight_memory: Annotated[
        str, typer.Option(metavar="SIZE", help="The most that weights may take.")
    ] = "4GB",
    tokens: Annotated[int, typer.Option(min=2, help="In the Task, half of them its prompt.")] = 128,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Write a full-size checkpoint of random weights, and time one Task with them streamed."""
    from verifier.bench.streaming import run_streaming_benchmark
    from verifier.engine.sizes import parse_size, size_text

    report = run_streaming_benchmark(folder, shape.lower(), parse_size(weight_memory), tokens, device, note)
    if as_json:
        return emit(asdict(report))
    return show_table(
        ("weights kept", size_text(report.resident_weight_bytes)),
        ("weights streamed", size_text(report.streamed_weight_bytes)),
        ("start and load", f"{report.load_seconds:.1f} s"),
        (f"one Task of {report.tokens:,} tokens", f"{report.task_seconds:.1f} s"),
        ("peak resident set", f"{report.peak_resident_bytes / 2**30:.2f} GiB"),
        ("value root", report.verifier_value_root),
        header=False,
    )
