"""`verifier run-task`: verify Task folders offline, or serve one duty on the network."""

import sys
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from verifier.cli.common import (
    ConfigFile,
    Device,
    Json,
    ModelDir,
    OptionalProfile,
    emit,
    error_document,
    note,
    printable,
    show_table,
)
from verifier.cli.engines import Engine, EngineUrl, Scales, WeightMemory, chosen_engine
from verifier.errors import BadInput, VerifierError
from verifier.files import as_task_id

if TYPE_CHECKING:
    from collections.abc import Iterator

    from verifier.task.pipeline import Verified
    from verifier.task.receipt import Receipt


def show_receipt(receipt: "Receipt") -> None:
    from verifier.audit.headlines import figure
    from verifier.protocol.judgment import enabled_metrics

    bounds = receipt.profile.verification_thresholds
    rows = []
    for metric in enabled_metrics(receipt.profile.metrics):
        value = getattr(receipt.summary, metric.field)
        figures = (f"{number / 1e6:.4f}" for number in (value, *metric.bounds(bounds)))
        rows.append((metric.label, *figures, metric.verdict(value, bounds)))
    summary = receipt.summary
    typer.secho(f"{receipt.verdict}  Task {receipt.task_id.hex()}", bold=True)
    if receipt.uncompared is not None:
        typer.echo(f"Nothing was compared, so this verdict judges no value: {printable(receipt.uncompared)}")
    typer.echo(
        f"{summary.finite_count:,} tokens compared and {summary.missing_compared_count:,} missing; "
        f"a PASS needs at least {bounds.pass_min_finite_count} "
        f"and at most {bounds.pass_max_missing_compared_count}.\n"
    )
    show_table(("metric", "value", "PASS bound", "REJECT bound", ""), *rows)
    typer.echo()
    if assessment := receipt.assessment:
        typer.secho(f"Assessment: {assessment.decision}, grade {assessment.grade}", bold=True)
        rows = [
            (f.id, f.status, "; ".join(filter(None, (f.message, figure(f))))) for f in assessment.concerns
        ]
        show_table(*rows, header=False) if rows else typer.echo("Every test passed.")
        typer.echo()
    roots = "verifier_value_root", "commit_hash", "metric_root"
    show_table(*((name, getattr(receipt, name).hex()) for name in roots), header=False)


def _verify_folders(
    folders: list[Path], profile: str | None, engine: str | None, url: str | None, **options: Any
) -> "Iterator[Verified | VerifierError]":
    from verifier.models.profiles import ModelProfile, load_profile
    from verifier.task.folder import task_profile
    from verifier.task.pipeline import Verifier

    chosen = load_profile(profile) if profile else None
    known: dict[bytes, ModelProfile] = {}

    def profile_of(folder: Path) -> ModelProfile | VerifierError:
        try:
            stated = task_profile(folder, known)
        except VerifierError as error:
            return error
        return chosen or stated

    for model, group in groupby(folders, profile_of):
        if isinstance(model, VerifierError):
            yield model
        else:
            with Verifier(model, engine=chosen_engine(model, engine, url=url), **options) as verifier:
                yield from verifier.verify_many(group)


def _save(verified: "Verified", folder: Path) -> None:
    """Only an earlier offline receipt of the same Task is ever replaced."""
    from verifier.task.receipt import RECEIPT_FILE, read_receipt

    if (folder / RECEIPT_FILE).exists():
        earlier = read_receipt(folder)
        if not earlier.placeholder or earlier.task_id != verified.receipt.task_id:
            raise BadInput(f"{folder} holds the receipt of another result; choose another folder")
    verified.save(folder)


def run_task(
    tasks: Annotated[
        list[str], typer.Argument(metavar="DIR... | TASK_ID", help="Task folders, or a Task's id.")
    ],
    receipt: Annotated[
        Path | None, typer.Option(metavar="OUT", help="The receipt's folder. Several go in OUT/<task id>.")
    ] = None,
    profile: OptionalProfile = None,
    model_dir: ModelDir = None,
    device: Device = None,
    engine: Engine = None,
    engine_url: EngineUrl = None,
    weight_memory: WeightMemory = None,
    fp8_scales: Scales = "stored",
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Verify Task folders offline, or serve one whole duty on the configured network."""
    from verifier.progress import progress

    if receipt and receipt.is_file():
        raise BadInput(f"{receipt} is a file, but a receipt is a folder; choose another --receipt")
    if len(tasks) == 1 and (task_id := as_task_id(tasks[0])):
        from verifier.cli.run import serve_one

        if engine or engine_url or weight_memory or fp8_scales != "stored":
            raise BadInput("a duty takes its engine, weight memory and FP8 scales from the node's settings")
        served = serve_one(task_id, config, device, receipt, as_json)
        return emit(served.model_dump(mode="json")) if as_json else show_receipt(served)

    folders, several, exit_code = list(map(Path, tasks)), len(tasks) > 1, 0
    with progress("Verifying", len(folders), shown=several and not sys.stdout.isatty()) as advance:
        outcomes = _verify_folders(
            folders,
            profile,
            engine,
            engine_url,
            model_dir=model_dir,
            device=device,
            weight_memory=weight_memory,
            fp8_scales=fp8_scales,
        )
        for outcome, folder in zip(outcomes, folders, strict=True):
            advance(1)
            if isinstance(outcome, VerifierError):
                if not several:
                    raise outcome
                exit_code = max(exit_code, outcome.exit_code)
                note(f"error: {folder}: {outcome}")
                if as_json:
                    emit({"task": str(folder)} | error_document(outcome))
                continue
            if receipt:
                _save(outcome, receipt / outcome.receipt.task_id.hex() if several else receipt)
            if as_json:
                emit(outcome.receipt.model_dump(mode="json"))
            elif several:
                assessment = outcome.receipt.assessment
                opinion = f"{assessment.decision:12}  {assessment.grade}" if assessment else f"{'-':16}"
                show_table((f"{outcome.receipt.verdict:12}", opinion, folder), header=False)
            else:
                show_receipt(outcome.receipt)
    note("Verified offline, as a placeholder Verifier with a throwaway salt. Nothing was sent.")
    raise typer.Exit(exit_code)
