"""Audit a receipt, an opening, or a Task from the chain's facts. This is the Python API."""

import codecs
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic_core import from_json

from verifier.audit.dossier import Dossier, Moment, Scorecard, Text
from verifier.audit.evidence import Exhibit, Sources, receipt_file
from verifier.audit.headlines import doubts, headlines, is_in_prompt
from verifier.audit.meaning import meaning
from verifier.audit.opening import FROM_OPENING, Opened, Opening
from verifier.audit.own import find_own
from verifier.audit.recompute import FROM_VALUES, STATED
from verifier.audit.replay import REPLAY
from verifier.audit.rows import Check, NoSource, RowStatus, holds
from verifier.audit.task_rows import FROM_TASK
from verifier.errors import BadInput, EngineFault, InvalidEvidence
from verifier.files import as_id_prefix, read_bounded
from verifier.stored import MAX_DOCUMENT_BYTES, read_document
from verifier.task.assessment.record import Assessment
from verifier.task.receipt import Receipt, read_receipt

_UNREADABLE = InvalidEvidence, EngineFault, NoSource  # a row has said why


def _is_opening(file: Path) -> bool:
    try:
        content = from_json(read_bounded(file, MAX_DOCUMENT_BYTES).removeprefix(codecs.BOM_UTF8))
    except ValueError:
        return False
    return isinstance(content, dict) and content.get("format") == Opening.model_fields["format"].default


def _differences(exhibit: Exhibit) -> list[int | None] | None:
    try:
        leaves = exhibit.comparison
    except _UNREADABLE:
        return None
    differences: list[int | None] = leaves.abs_diff_fp.tolist()
    for position in np.flatnonzero(~leaves.finite):
        differences[position] = None
    return differences


def _text(exhibit: Exhibit) -> Text:
    from verifier.audit.text import find_tokenizer, pieces

    tokenizer = find_tokenizer(exhibit)
    prompt = output = None
    with suppress(*_UNREADABLE):
        output = exhibit.ours.token_ids.tolist()
    with suppress(*_UNREADABLE):
        if exhibit.sources.task:
            prompt = exhibit.tokens.prompt.tolist()
            output = output or exhibit.tokens.generated.tolist()
    is_marked = any(
        is_in_prompt(found) and found.worst_positions for found in doubts(exhibit.receipt.assessment)
    )
    return Text(
        prompt_ids=prompt,
        prompt=tokenizer.decode(prompt) if tokenizer and prompt is not None else None,
        prompt_tokens=tuple(pieces(tokenizer, prompt)) if tokenizer and prompt and is_marked else None,
        output_ids=output,
        output_tokens=tuple(pieces(tokenizer, output)) if tokenizer and output is not None else None,
    )


def _dossier(
    subject: Literal["receipt", "opening", "task"], checks: list[Check], strict: bool, **facts: Any
) -> Dossier:
    proves, does_not_prove = meaning(subject, checks)
    ok = holds(checks, strict=strict)
    dossier = Dossier(
        subject=subject, ok=ok, checks=tuple(checks), proves=proves, does_not_prove=does_not_prove, **facts
    )
    return dossier.replace(headlines=tuple(headlines(dossier)))


def _uncompared(receipt: Receipt) -> str | None:
    """The summary decides, since it is bound. The reason is the Verifier's word."""
    if receipt.summary.finite_count:
        return None
    by_default = (
        "no position has a value on both sides" if receipt.summary.leaf_count else "the output has no token"
    )
    return receipt.uncompared or by_default


def _receipt_dossier(
    subject: Literal["receipt", "opening"],
    exhibit: Exhibit,
    checks: list[Check],
    strict: bool,
    **facts: Any,
) -> Dossier:
    receipt = exhibit.receipt
    if exhibit.sources.chain:
        from verifier.audit.chain_rows import audit_against_chain

        chain_checks, facts["rounds"] = audit_against_chain(exhibit)
    else:
        claim = "The chain accepted this result, and its round's outcome follows"
        chain_checks = [Check(id="chain", status=RowStatus.SKIPPED, claim=claim, detail="needs --chain")]
    named = "verdict task_id chain_id verifier_address verify_round placeholder model stack assessment"
    return _dossier(
        subject,
        checks + chain_checks,
        strict,
        **{name: getattr(receipt, name) for name in named.split()},
        uncompared=_uncompared(receipt),
        worker_address=receipt.task.worker_address,
        tokens=receipt.task.generated_token_count,
        timeline=tuple(Moment(**dict(step)) for step in receipt.timeline),
        metrics=(
            Scorecard.of(receipt.verify_round, receipt.verifier_address, receipt.summary, receipt.profile),
        ),
        **facts,
    )


def audit_receipt(
    exhibit: Exhibit,
    *,
    replay: bool = False,
    strict: bool = False,
    differences: bool = False,
    show_text: bool = False,
) -> Dossier:
    task = exhibit.sources.task
    if replay and not task:
        raise BadInput("a replay needs the prompt, which a receipt does not hold; add --task DIR")
    checks = FROM_VALUES.run(exhibit) + STATED.run(exhibit)
    checks += FROM_TASK.run(exhibit) if task else FROM_TASK.skip("needs --task")
    checks += REPLAY.run(exhibit) if replay else REPLAY.skip("needs --replay")
    return _receipt_dossier(
        "receipt",
        exhibit,
        checks,
        strict,
        abs_diff_fp=_differences(exhibit) if differences else None,
        text=_text(exhibit) if show_text else None,
    )


def audit_opening(opening: Opening, sources: Sources, *, strict: bool = False) -> Dossier:
    exhibit = Exhibit(opening.receipt, None, sources)
    checks = FROM_OPENING.run(Opened(opening, exhibit)) + STATED.run(exhibit)
    return _receipt_dossier("opening", exhibit, checks, strict)


def audit_task(
    task_id: bytes, sources: Sources, *, strict: bool = False, assessment: Assessment | None = None
) -> Dossier:
    """`assessment` is the auditor's own, if its node verified the Task. The chain knows of none."""
    from verifier.audit.chain_rows import audit_rounds

    if not sources.chain:
        raise BadInput("auditing a Task id needs a chain endpoint; add --chain URL")
    checks, facts = audit_rounds(task_id, sources)
    return _dossier("task", checks, strict, task_id=task_id, assessment=assessment, **facts)


def audit(
    target: str | Path,
    sources: Sources | None = None,
    *,
    replay: bool = False,
    strict: bool = False,
    differences: bool = False,
    show_text: bool = False,
) -> Dossier:
    """`target` is a receipt's folder or file, an opening, or a Task's id in hex.

    An id is audited from the chain. With an option that needs a receipt, it stands for the node's own.
    """
    sources = sources or Sources()
    needs_receipt = sources.task or replay or show_text
    if prefix := as_id_prefix(str(target)):
        own = find_own(prefix, sources.state_dir)
        if not needs_receipt:
            assessment = read_receipt(own.receipt).assessment if own.receipt else None
            return audit_task(own.task_id, sources, strict=strict, assessment=assessment)
        target, sources = own.require_receipt(), replace(sources, task=sources.task or own.task)
    if not _is_opening(file := receipt_file(Path(target))):
        exhibit = Exhibit.read(file, sources)
        return audit_receipt(
            exhibit, replay=replay, strict=strict, differences=differences, show_text=show_text
        )
    if needs_receipt:
        raise BadInput("--task, --replay and --show-text go with a whole receipt")
    return audit_opening(read_document(Opening, file), sources, strict=strict)
