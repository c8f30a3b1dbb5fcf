"""Audit a receipt, an opening, or a Task from the chain's facts. This is the Python API."""

import codecs
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic_core import from_json

from verifier.audit.dossier import Dossier, Event, Scorecard, Text
from verifier.audit.evidence import Evidence, Sources, receipt_file
from verifier.audit.meaning import meaning
from verifier.audit.opening import FROM_OPENING, Opened, Opening
from verifier.audit.recompute import FROM_VALUES, STATED
from verifier.audit.replay import REPLAY
from verifier.audit.rows import Check, NoSource, Status, holds
from verifier.audit.task_rows import FROM_TASK
from verifier.errors import BadInput, EngineFault, InvalidEvidence
from verifier.files import as_task_id, read_bounded
from verifier.stored import MAX_DOCUMENT_BYTES, read_document

_UNREADABLE = InvalidEvidence, EngineFault, NoSource  # a row has said why


def _is_opening(file: Path) -> bool:
    try:
        content = from_json(read_bounded(file, MAX_DOCUMENT_BYTES).removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return False
    return isinstance(content, dict) and content.get("format") == Opening.model_fields["format"].default


def _differences(evidence: Evidence) -> list[int | None] | None:
    try:
        leaves = evidence.comparison
    except _UNREADABLE:
        return None
    differences: list[int | None] = leaves.abs_diff_fp.tolist()
    for position in np.flatnonzero(~leaves.finite):
        differences[position] = None
    return differences


def _text(evidence: Evidence) -> Text:
    from verifier.audit.text import find_tokenizer, pieces

    tokenizer = find_tokenizer(evidence)
    prompt = output = None
    with suppress(*_UNREADABLE):
        output = evidence.ours.token_ids.tolist()
    with suppress(*_UNREADABLE):
        if evidence.sources.task:
            prompt = evidence.tokens.prompt.tolist()
            output = output or evidence.tokens.generated.tolist()
    return Text(
        prompt_ids=prompt,
        prompt=tokenizer.decode(prompt) if tokenizer and prompt is not None else None,
        output_ids=output,
        output_tokens=tuple(pieces(tokenizer, output)) if tokenizer and output is not None else None,
    )


def _dossier(
    subject: Literal["receipt", "opening", "task"], checks: list[Check], strict: bool, **facts: Any
) -> Dossier:
    proves, does_not_prove = meaning(subject, checks)
    ok = holds(checks, strict=strict)
    return Dossier(
        subject=subject, ok=ok, checks=tuple(checks), proves=proves, does_not_prove=does_not_prove, **facts
    )


def _receipt_dossier(
    subject: Literal["receipt", "opening"],
    evidence: Evidence,
    checks: list[Check],
    strict: bool,
    **facts: Any,
) -> Dossier:
    receipt = evidence.receipt
    if evidence.sources.chain:
        from verifier.audit.chain_rows import audit_against_chain

        chain_checks, facts["rounds"] = audit_against_chain(evidence)
    else:
        claim = "The chain accepted this result, and its round's outcome follows"
        chain_checks = [Check(id="chain", status=Status.SKIPPED, claim=claim, detail="needs --chain")]
    named = "verdict task_id chain_id verifier_address verify_round placeholder model stack assessment"
    return _dossier(
        subject,
        checks + chain_checks,
        strict,
        **{name: getattr(receipt, name) for name in named.split()},
        worker_address=receipt.task.worker_address,
        tokens=receipt.task.generated_token_count,
        timeline=tuple(Event(**dict(step)) for step in receipt.timeline),
        metrics=(
            Scorecard.of(receipt.verify_round, receipt.verifier_address, receipt.summary, receipt.profile),
        ),
        **facts,
    )


def audit_receipt(
    evidence: Evidence,
    *,
    replay: bool = False,
    strict: bool = False,
    differences: bool = False,
    show_text: bool = False,
) -> Dossier:
    task = evidence.sources.task
    if replay and not task:
        raise BadInput("a replay needs the prompt, which a receipt does not hold; add --task DIR")
    checks = FROM_VALUES.run(evidence) + STATED.run(evidence)
    checks += FROM_TASK.run(evidence) if task else FROM_TASK.skip("needs --task")
    checks += REPLAY.run(evidence) if replay else REPLAY.skip("needs --replay")
    return _receipt_dossier(
        "receipt",
        evidence,
        checks,
        strict,
        abs_diff_fp=_differences(evidence) if differences else None,
        text=_text(evidence) if show_text else None,
    )


def audit_opening(opening: Opening, sources: Sources, *, strict: bool = False) -> Dossier:
    evidence = Evidence(opening.receipt, None, sources)
    checks = FROM_OPENING.run(Opened(opening, evidence)) + STATED.run(evidence)
    return _receipt_dossier("opening", evidence, checks, strict)


def audit_task(task_id: bytes, endpoints: tuple[str, ...], *, strict: bool = False) -> Dossier:
    from verifier.audit.chain_rows import audit_rounds

    if not endpoints:
        raise BadInput("auditing a Task id needs a chain endpoint; add --chain URL")
    checks, facts = audit_rounds(task_id, endpoints)
    return _dossier("task", checks, strict, task_id=task_id, **facts)


def audit(
    target: str | Path,
    sources: Sources | None = None,
    *,
    replay: bool = False,
    strict: bool = False,
    differences: bool = False,
    show_text: bool = False,
) -> Dossier:
    """`target` is a receipt's folder or file, an opening, or a Task's id in hex."""
    sources, task_id, file = sources or Sources(), as_task_id(str(target)), receipt_file(Path(target))
    if not task_id and not _is_opening(file):
        evidence = Evidence.read(file, sources)
        return audit_receipt(
            evidence, replay=replay, strict=strict, differences=differences, show_text=show_text
        )
    if sources.task or replay or show_text:
        raise BadInput("--task, --replay and --show-text go with a whole receipt")
    if task_id:
        return audit_task(task_id, sources.chain, strict=strict)
    return audit_opening(read_document(Opening, file), sources, strict=strict)
