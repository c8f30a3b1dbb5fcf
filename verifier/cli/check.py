"""`verifier check`: judge any provider's saved answers. `probe` shares its options and ending."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from verifier.cli.common import (
    DEFAULT_PROFILE,
    Device,
    Json,
    OptionalProfile,
    emit,
    note,
    printable,
    show_table,
    wrapped,
)
from verifier.cli.engines import Engine, EngineUrl, RayAddress, Replicas, Scales, WeightMemory, chosen_engine
from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.task.transcripts.check import Checker

SHOWN_PROVIDERS = 20
TranscriptFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="JSON Lines, gzipped or not; - is standard input.")
]
Model = Annotated[
    str | None,
    typer.Option(
        "--model", metavar="DIR|NAME", help="The model's folder, or its name on the Hugging Face Hub."
    ),
]
ReportFile = Annotated[
    Path | None, typer.Option("--report", metavar="FILE.html", help="Write one page to send to the provider.")
]
ShowText = Annotated[bool, typer.Option("--show-text", help="Put prompts and outputs in the report.")]
FailOn = Annotated[
    Literal["rejected", "needs_review"] | None,
    typer.Option(
        "--fail-on", case_sensitive=False, help="Exit 1 if a provider's decision is this, or worse."
    ),
]


@contextmanager
def opened_checker(
    profile: str | None, model: str | None, place: tuple[Any, ...], loading: dict[str, Any]
) -> Iterator["Checker"]:
    """`place` holds the arguments of `chosen_engine`, and `loading` those of `Verifier`."""
    from verifier.task.pipeline import Verifier
    from verifier.task.transcripts.check import Checker, chosen_model

    if not (profile or model):
        profile = DEFAULT_PROFILE
        note(f"Checking against {profile}. Name another model with --profile or --model.")
    chosen, folder, is_stand_in = chosen_model(profile, model)
    with Verifier(chosen, model_dir=folder, engine=chosen_engine(chosen, *place), **loading) as verifier:
        yield Checker(verifier, with_verdict=not is_stand_in)


@dataclass
class Ending:
    """What follows the last answer: the report, the verdicts and the exit code."""

    checker: "Checker"
    report: Path | None
    show_text: bool
    fail_on: str | None

    def __post_init__(self) -> None:
        if not self.report:
            if self.show_text:
                raise BadInput("--show-text puts prompts and outputs in the report, so it needs --report")
            return
        if self.report.suffix.lower() not in (".html", ".htm") or self.report.is_dir():
            raise BadInput(f"--report writes a web page, so its name must end in .html, unlike {self.report}")
        self.report.parent.mkdir(parents=True, exist_ok=True)  # before any work, in case it cannot be
        from verifier.audit.provider_report import ProviderReport

        self._page = ProviderReport(self.checker, show_text=self.show_text)

    def finish(self, totals: dict[str, Any], *, as_json: bool, is_incomplete: bool) -> typer.Exit:
        from verifier.files import write_file
        from verifier.task.transcripts.check import worst_decision

        emit({"totals": totals}) if as_json else _show_providers(
            totals["providers"], self.checker.verifier.model.name
        )
        if totals["unpooled"]:
            note(f"{totals['unpooled']:,} lines are in no provider's record: too many providers.")
        if self.report:
            write_file(self.report, self._page.html().encode(), mode=0o600 if self.show_text else 0o644)
            note(f"Wrote {self.report}")
        has_failed = self.fail_on and worst_decision(totals) in ("rejected", self.fail_on)
        return typer.Exit(1 if has_failed and totals["providers"] else 2 if is_incomplete else 0)


def show_result(result: dict[str, Any], *, brief: bool = False) -> None:
    """`brief` leaves out what could not be checked."""
    name = f"line {result['line']}" if result["id"] is None else str(result["id"])
    name += f", choice {result['choice']}" if "choice" in result else ""
    typer.echo(
        f"{result['verdict'] or '-':12}  {result['decision']:12}  {result['grade']}  {printable(name)}"
    )
    quiet = ("pass", "unchecked") if brief or result["decision"] != "needs_review" else ("pass",)
    for finding in result["findings"]:
        if finding["status"] not in quiet and finding["id"] != "commitment":
            figures = (
                f" ({finding['statistic']:.3g}; bound {finding['bound']:.3g})" if finding["statistic"] else ""
            )
            typer.echo(f"    {finding['status']:9}  {finding['id']}: {finding['message']}{figures}")


def _show_rates(totals: dict[str, Any]) -> None:
    typer.echo(f"\n{totals['checked']:,} checked; {totals['bad_lines']:,} could not be.")
    counts = totals["verdicts"] | totals["decisions"]
    if rows := [
        (name, counts[name], f"{rate:.1%}") for name, rate in totals["rates"].items() if rate is not None
    ]:
        show_table(*rows, header=False)


def _show_providers(providers: dict[str, dict[str, Any]], model: str) -> None:
    colours = {"approved": "green", "needs_review": "yellow", "rejected": "red"}
    typer.echo(f"\nAgainst {printable(model)}:")
    if len(providers) > SHOWN_PROVIDERS:
        rows = ((name, x["decision"], x["answers"], x["headline"]) for name, x in providers.items())
        return show_table(("Provider", "decision", "answers", "conclusion"), *rows)
    for name, provider in providers.items():
        headline = f"\n{printable(name)}: {provider['headline']} ({provider['decision']})"
        typer.secho(headline, bold=True, fg=colours[provider["decision"]])
        for line in (*provider["reasons"], *(f"Next: {advice}" for advice in provider["advice"])):
            typer.echo(f"  - {wrapped(line, 4)}")
    return None


def check(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="JSON Lines or JSON, gzipped or not; - is standard input."),
    ],
    profile: OptionalProfile = None,
    model: Model = None,
    report: ReportFile = None,
    show_text: ShowText = False,
    fail_on: FailOn = None,
    device: Device = None,
    weight_memory: WeightMemory = None,
    fp8_scales: Scales = "stored",
    engine: Engine = None,
    engine_url: EngineUrl = None,
    ray_address: RayAddress = None,
    replicas: Replicas = None,
    as_json: Json = False,
) -> None:
    """Say whether saved answers came from the model that their provider claims.

    With --model and no --profile, no statistic can reject. With neither, the Profile is smollm2-135m.
    """
    from verifier.progress import progress
    from verifier.task.transcripts.reading import file_size

    place = engine, ray_address, replicas, engine_url
    loading = {"device": device, "weight_memory": weight_memory, "fp8_scales": fp8_scales}
    sizes = [file_size(file) for file in files]
    with opened_checker(profile, model, place, loading) as checker:
        ending = Ending(checker, report, show_text, fail_on)
        size = None if None in sizes else sum(filter(None, sizes))
        with progress("Checking", size, in_bytes=True, shown=not sys.stdout.isatty()) as advance:
            for result in checker.check_files(files, advance):
                if "error" in result:
                    note(f"error: {result['error']}")
                if as_json:
                    emit(result)
                elif "error" not in result:
                    show_result(result)
        totals = checker.totals()
        if not as_json:
            _show_rates(totals)
        raise ending.finish(totals, as_json=as_json, is_incomplete=bool(totals["bad_lines"]))
