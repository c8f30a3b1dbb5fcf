"""`verifier audit`: recheck a receipt, an opening, or a Task from the chain's facts."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.cli.common import (
    ConfigFile,
    Device,
    Json,
    ModelDir,
    OptionalProfile,
    emit,
    note,
    printable,
    wrapped,
)
from verifier.cli.engines import WeightMemory
from verifier.errors import BadInput
from verifier.files import as_id_prefix

if TYPE_CHECKING:
    from verifier.audit.dossier import Dossier
    from verifier.node.settings import Settings

TaskDir = Annotated[Path | None, typer.Option("--task", metavar="DIR", help="The receipt's Task folder.")]
Endpoints = Annotated[
    list[str] | None,
    typer.Option("--chain", metavar="URL", help="A chain REST endpoint. It can be repeated."),
]
_COLOURS = {"PASS": "green", "FAIL": "red", "UNAVAILABLE": "yellow"}
_TONES = {"good": "green", "bad": "red", "doubt": "yellow"}


def node_settings(target: str, config: Path | None) -> "Settings | None":
    """Only for a Task's id, which the node may know, and which needs an endpoint."""
    if not as_id_prefix(target):
        return None
    from verifier.node.settings import DEFAULT_CONFIG, load_settings

    return load_settings(config) if config or DEFAULT_CONFIG.exists() else None


def receipt_and_task(target: str, config: Path | None) -> tuple[Path, Path | None]:
    """The path given, or the folders that the node kept for the Task with this id."""
    from verifier.audit.own import find_own

    if not (prefix := as_id_prefix(target)):
        return Path(target), None
    settings = node_settings(target, config)
    own = find_own(prefix, settings.state_dir if settings else None)
    return own.require_receipt(), own.task


def _show(dossier: "Dossier") -> None:
    from verifier.audit.rows import tally

    for place, headline in enumerate(dossier.headlines):
        if headline.tone != "good" or not place:
            title = typer.style(f"{printable(headline.title)}.", fg=_TONES[headline.tone], bold=True)
            typer.echo(f"{title}\n  {wrapped(printable(headline.text), 2)}")
            for detail in headline.details:
                typer.echo(f"  - {wrapped(printable(detail), 4)}")
    typer.echo()
    width = max(len(check.id) for check in dossier.checks)
    for check in dossier.checks:
        words = ": ".join(filter(None, (check.claim if check.status == "PASS" else "", check.detail)))
        status = typer.style(f"{check.status:11}", fg=_COLOURS.get(check.status))
        typer.echo(f"{status}  {check.id:{width}}  {wrapped(printable(words), width + 15)}")
        if check.by_hand:
            typer.echo(f"{'':{width + 13}}  {wrapped(printable(check.by_hand), width + 15)}")
    ending = f"The audit {dossier.outcome}: {tally(dossier.checks)}. The stated verdict is "
    ending += printable(dossier.verdict or "absent")
    if dossier.uncompared is not None:
        ending += ", with nothing compared"
    if dossier.assessment and dossier.assessment.decision == "rejected":
        ending += ", and the assessment rejects the Task"
    typer.secho(f"\n{ending}.", bold=True)
    typer.echo("It does not prove:")
    for statement in dossier.does_not_prove:
        typer.echo(f"- {wrapped(statement, 2)}")


def _export_opening(receipt: Path, position: int, out: Path | None, as_json: bool) -> None:
    from verifier.audit.evidence import Exhibit
    from verifier.audit.export import require_replaceable
    from verifier.audit.opening import FROM_OPENING, Opened, Opening, open_position
    from verifier.errors import InvalidEvidence
    from verifier.stored import write_document

    if not (out or as_json):
        raise BadInput("say where the opening goes, with --out FILE or --json")
    if out:
        require_replaceable(out, Opening)
    exhibit = Exhibit.read(receipt)
    opening = open_position(exhibit, position)
    for check in FROM_OPENING.run(Opened(opening, exhibit)):
        if check.status not in ("PASS", "SKIPPED"):
            raise InvalidEvidence(check.id, check.detail)
    if out:
        write_document(opening, out)
        note(f"Wrote {out}. It shows the token at position {position}, and both sides' top-k there.")
    if as_json:
        emit(opening.model_dump(mode="json"))


def audit(
    target: Annotated[
        str,
        typer.Argument(
            metavar="RECEIPT | OPENING | TASK_ID",
            help="A receipt, an opening, or a Task's id. For a duty of yours, the id's start will do.",
        ),
    ],
    task: TaskDir = None,
    chain: Endpoints = None,
    replay: Annotated[bool, typer.Option("--replay", help="Run the model again. Needs --task.")] = False,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on an UNAVAILABLE row too.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write a dossier: .md or .html with a JSON twin, or .json."),
    ] = None,
    show_text: Annotated[
        bool, typer.Option("--show-text", help="Put the prompt and the output in the dossier.")
    ] = False,
    position: Annotated[
        int | None,
        typer.Option("--open", metavar="POSITION", help="Export one position's Merkle opening instead."),
    ] = None,
    profile: OptionalProfile = None,
    model_dir: ModelDir = None,
    device: Device = None,
    weight_memory: WeightMemory = None,
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Recheck a receipt, an opening, or a Task's rounds on the chain. It needs no key and no GPU."""
    from verifier.audit import run
    from verifier.audit.evidence import Sources
    from verifier.audit.export import dossier_files, write_dossier

    if position is not None:
        return _export_opening(receipt_and_task(target, config)[0], position, out, as_json)
    if out:
        dossier_files(out)  # refused before a long replay, not after
    try:
        settings = node_settings(target, config)
    except BadInput:
        if not chain or len(as_id_prefix(target) or "") < 64:
            raise
        settings = None  # they could only have added the node's own assessment
    sources = Sources(task, profile, model_dir, device, tuple(chain or ()), weight_memory=weight_memory)
    if settings:
        sources = replace(sources, state_dir=settings.state_dir)
    if settings and not chain:
        sources = replace(sources, chain=tuple(settings.chain.endpoints), ca_file=settings.chain.ca_file)
    dossier = run.audit(
        target, sources, replay=replay, strict=strict, differences=bool(out), show_text=show_text
    )
    emit(dossier.model_dump(mode="json")) if as_json else _show(dossier)
    if dossier.text and dossier.text.output_ids and not dossier.text.output_tokens:
        note("No tokenizer is at hand, so tokens appear as ids. Name it with --profile and --model.")
    if out:
        note(f"Wrote {' and '.join(map(str, write_dossier(dossier, out)))}.")
    raise typer.Exit(0 if dossier.ok else 1)
