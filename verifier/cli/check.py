"""`verifier check`: judge any provider's transcripts, with no chain."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from verifier.cli.common import (
    DEFAULT_PROFILE,
    Device,
    Json,
    ModelDir,
    OptionalProfile,
    emit,
    note,
    printable,
    show_table,
)
from verifier.cli.engines import Engine, RayAddress, Replicas, chosen_engine
from verifier.errors import BadInput

TranscriptFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="JSON Lines, gzipped or not; - is standard input.")
]


def _show_line(result: dict[str, Any]) -> None:
    name = f"line {result['line']}" if result["id"] is None else result["id"]
    typer.echo(
        f"{result['verdict'] or '-':12}  {result['decision']:12}  {result['grade']}  {printable(name)}"
    )
    for finding in result["findings"]:
        if finding["status"] != "pass" and finding["id"] != "commitment":
            figures = (
                f" ({finding['statistic']:.3g}; bound {finding['bound']:.3g})" if finding["statistic"] else ""
            )
            typer.echo(f"    {finding['status']:9}  {finding['id']}: {finding['message']}{figures}")


def _show_totals(totals: dict[str, Any]) -> None:
    typer.echo(f"\n{totals['checked']:,} checked; {totals['bad_lines']:,} could not be.")
    counts = totals["verdicts"] | totals["decisions"]
    if rows := [
        (name, counts[name], f"{rate:.1%}") for name, rate in totals["rates"].items() if rate is not None
    ]:
        show_table(*rows, header=False)
    if totals["workers"]:
        columns = "decision", "tasks", "approved", "needs_review", "rejected", "evidence"
        typer.echo()
        show_table(
            ("Worker", *columns),
            *((name, *(record[key] for key in columns)) for name, record in totals["workers"].items()),
        )


def check(
    file: TranscriptFile,
    profile: OptionalProfile = None,
    model_dir: ModelDir = None,
    device: Device = None,
    engine: Engine = None,
    ray_address: RayAddress = None,
    replicas: Replicas = None,
    as_json: Json = False,
) -> None:
    """Judge saved transcripts: the protocol's verdict, and our assessment.

    With --model and no --profile there are figures and no verdict. With neither, the Profile is smollm2-135m.
    """
    from verifier.models.profiles import load_profile
    from verifier.progress import progress
    from verifier.task.transcripts.check import check_transcripts, stand_in_profile
    from verifier.task.transcripts.reading import file_size, read_lines

    if not (profile or model_dir):
        profile = DEFAULT_PROFILE
        note(f"Checking against {profile}. Name another model with --profile or --model.")
    model = load_profile(profile) if profile else stand_in_profile(model_dir)
    build = chosen_engine(model, engine, ray_address, replicas)
    with progress("Checking", file_size(file), in_bytes=True, shown=not sys.stdout.isatty()) as advance:
        for result in check_transcripts(
            read_lines(file, advance), profile, model_dir=model_dir, device=device, engine=build
        ):
            if totals := result.get("totals"):
                if not totals["checked"] + totals["bad_lines"]:
                    raise BadInput(f"{file} holds no transcripts")
                emit(result) if as_json else _show_totals(totals)
                if totals["unpooled"]:
                    note(f"{totals['unpooled']:,} lines are in no Worker's record: too many Workers.")
                raise typer.Exit(2 if totals["bad_lines"] else 0)
            if "error" in result:
                note(f"error: {result['error']}")
            if as_json:
                emit(result)
            elif "error" not in result:
                _show_line(result)
