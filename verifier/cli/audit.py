"""`verifier audit`: recheck a receipt, an opening, or a Task from the chain's facts."""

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
from verifier.errors import BadInput
from verifier.files import as_task_id

if TYPE_CHECKING:
    from verifier.audit.dossier import Dossier

TaskDir = Annotated[Path | None, typer.Option("--task", metavar="DIR", help="The receipt's Task folder.")]
Endpoints = Annotated[
    list[str] | None,
    typer.Option("--chain", metavar="URL", help="A chain REST endpoint. It can be repeated."),
]
_COLOURS = {"PASS": "green", "FAIL": "red", "UNAVAILABLE": "yellow"}


def _show(dossier: "Dossier") -> None:
    from verifier.audit.rows import tally

    width = max(len(check.id) for check in dossier.checks)
    for check in dossier.checks:
        words = ": ".join(filter(None, (check.claim if check.status == "PASS" else "", check.detail)))
        status = typer.style(f"{check.status:11}", fg=_COLOURS.get(check.status))
        typer.echo(f"{status}  {check.id:{width}}  {wrapped(printable(words), width + 15)}")
        if check.by_hand:
            typer.echo(f"{'':{width + 13}}  {wrapped(printable(check.by_hand), width + 15)}")
    headline = f"The audit {dossier.headline}: {tally(dossier.checks)}."
    typer.secho(f"\n{headline} The stated verdict is {printable(dossier.verdict or 'absent')}.", bold=True)
    typer.echo("It does not prove:")
    for statement in dossier.does_not_prove:
        typer.echo(f"- {wrapped(statement, 2)}")


def _export_opening(target: str, position: int, out: Path | None, as_json: bool) -> None:
    from verifier.audit.evidence import Evidence
    from verifier.audit.export import require_replaceable
    from verifier.audit.opening import FROM_OPENING, Opened, Opening, open_position
    from verifier.errors import InvalidEvidence
    from verifier.stored import write_document

    if not (out or as_json):
        raise BadInput("say where the opening goes, with --out FILE or --json")
    if out:
        require_replaceable(out, Opening)
    evidence = Evidence.read(Path(target))
    opening = open_position(evidence, position)
    for check in FROM_OPENING.run(Opened(opening, evidence)):
        if check.status != "PASS":
            raise InvalidEvidence(check.id, check.detail)
    if out:
        write_document(opening, out)
        note(f"Wrote {out}. It shows the token at position {position}, and both sides' top-k there.")
    if as_json:
        emit(opening.model_dump(mode="json"))


def audit(
    target: Annotated[
        str,
        typer.Argument(metavar="RECEIPT | OPENING | TASK_ID", help="A receipt's folder or file, or an id."),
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
    config: ConfigFile = None,
    as_json: Json = False,
) -> None:
    """Recheck a receipt, an opening, or a Task's rounds on the chain. It needs no key and no GPU."""
    from verifier.audit import run
    from verifier.audit.evidence import Sources
    from verifier.audit.export import dossier_files, write_dossier

    if position is not None:
        return _export_opening(target, position, out, as_json)
    if out:
        dossier_files(out)  # refused before a long replay, not after
    if not chain and as_task_id(target):
        from verifier.node.settings import DEFAULT_CONFIG, load_settings

        chain = load_settings(config).chain.endpoints if config or DEFAULT_CONFIG.exists() else None
    sources = Sources(task, profile, model_dir, device, tuple(chain or ()))
    dossier = run.audit(
        target, sources, replay=replay, strict=strict, differences=bool(out), show_text=show_text
    )
    emit(dossier.model_dump(mode="json")) if as_json else _show(dossier)
    if dossier.text and dossier.text.output_ids and not dossier.text.output_tokens:
        note("No tokenizer is at hand, so tokens appear as ids. Name it with --profile and --model.")
    if out:
        note(f"Wrote {' and '.join(map(str, write_dossier(dossier, out)))}.")
    raise typer.Exit(0 if dossier.ok else 1)
