"""`verifier profile calibrate`: fit a Profile's bounds to honest transcripts."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from verifier.cli.check import TranscriptFile
from verifier.cli.common import Device, Json, ModelDir, ProfileName, emit, note, show_table

if TYPE_CHECKING:
    from verifier.task.transcripts.calibration import Calibration


def _percent(share: dict[str, Any]) -> str:
    low, high = share["interval"]
    return f"{share['rate']:.0%} ({100 * low:.0f}-{100 * high:.0f})"


def _show(calibration: "Calibration", classes: dict[str, Any]) -> None:
    from verifier.protocol.judgment import enabled_metrics

    profile, bounds = calibration.model.profile, calibration.bounds
    rows = [
        (metric.label, *(f"{bound / 1e6:.3f}" for bound in metric.bounds(profile.verification_thresholds)))
        for metric in enabled_metrics(profile.metrics)
    ]
    show_table(("protocol metric", "PASS", "REJECT"), *rows)
    typer.echo()
    limits = {name: getattr(bounds, name) for name in ("model", "opening", "level", "spike")}
    show_table(
        ("finding", "review above", "reject above"),
        *((name, limit.review, limit.reject or "-") for name, limit in limits.items()),
        ("logit gap", bounds.logit_gap, "-"),
    )
    typer.echo(
        "Every honest seeded transcript replayed, so a seeded answer that does not will ask for review."
        if bounds.seeds_replay
        else "Too few honest seeds replayed, so an answer that fits no known sampler is left unchecked."
    )
    typer.echo("\nOn held-out prompts, for outputs of 16 tokens or more, with 95% intervals:")
    columns = "PASS", "REJECT", "approved", "rejected"
    show_table(
        ("class", "count", *columns, "rejected in 8"),
        *(
            (
                name,
                row["transcripts"],
                *(_percent(row[column]) for column in columns),
                "-" if row["pooled_rejected"] is None else f"{row['pooled_rejected']:.0%}",
            )
            for name, row in classes.items()
        ),
    )


def calibrate(
    file: TranscriptFile,
    profile: ProfileName,
    out: Annotated[
        Path | None, typer.Option(help="A new folder for the fitted Profile, the report and the plot.")
    ] = None,
    rate: Annotated[
        float, typer.Option("--false-rejection-rate", help="The share of honest Tasks that may be rejected.")
    ] = 0.001,
    keep_thresholds: Annotated[
        bool,
        typer.Option("--keep-thresholds", help="Leave the protocol's bounds, as for a registered Profile."),
    ] = False,
    model_dir: ModelDir = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Fit the protocol's bounds and the assessment's to honest transcripts.

    Lines with a `class` other than "honest" are not fitted, and measure detection instead.
    """
    from verifier.progress import progress
    from verifier.task.pipeline import Verifier
    from verifier.task.transcripts import calibration
    from verifier.task.transcripts.reading import file_size, read_lines

    if out:
        calibration.require_new_folder(out)
    bad_lines = 0

    def on_bad_line(message: str) -> None:
        nonlocal bad_lines
        bad_lines += 1
        note(f"error: {message}")

    with (
        Verifier(profile, model_dir=model_dir, device=device) as verifier,
        progress("Scoring", file_size(file), in_bytes=True) as advance,
    ):
        fitted = calibration.calibrate(
            read_lines(file, advance),
            verifier,
            rate=rate,
            keep_thresholds=keep_thresholds,
            on_bad_line=on_bad_line,
        )
    if out:
        fitted.save(out)
    report = fitted.report()
    emit(report | {"path": out and str(out), "bad_lines": bad_lines}) if as_json else _show(
        fitted, report["classes"]
    )
    note(
        f"Wrote {out}. Use it with --profile {out}."
        if out
        else "Nothing was written. Save these bounds with --out DIR."
    )
    raise typer.Exit(2 if bad_lines else 0)
