"""What a reader of an audit must hear first. A Task can pass on the chain and still be forged."""

from collections.abc import Iterator, Sequence

from verifier.audit.dossier import Dossier, Headline
from verifier.audit.rows import RowStatus
from verifier.task.assessment.record import Assessment, Decision, Finding, Status

_LISTED_POSITIONS = 8
_UNDECIDED = {
    "INCONCLUSIVE": "The metrics reach no REJECT bound, but miss a PASS bound.",
    "NO_CONSENSUS": "Too few Verifiers agreed on PASS or on REJECT.",
    "VERIFY_FAILED": "Too few Verifiers revealed a result.",
    "VERIFY_UNAVAILABLE": "The Task could not be verified.",
}
_REJECTED = {
    "REJECT": "A metric reaches its REJECT bound: the Worker's logprobs are not this model's.",
    "FAIL": "The Verifiers agreed on REJECT.",
}


def figure(finding: Finding) -> str:
    """The finding's number against its bounds, and where it arose. Empty if it has neither."""
    numbers = (
        ("measured", finding.statistic),
        ("passes up to", finding.bound),
        ("fails above", finding.reject_bound),
    )
    parts = [f"{name} {number:,.4g}" for name, number in numbers if number is not None]
    if positions := finding.worst_positions:
        listed, rest = ", ".join(map(str, positions[:_LISTED_POSITIONS])), len(positions) - _LISTED_POSITIONS
        name = f"worst {'prompt ' * is_in_prompt(finding)}position{'s' * (len(positions) > 1)}"
        parts.append(f"{name} {listed}" + (f" and {rest:,} more" if rest > 0 else ""))
    return "; ".join(parts)


def is_in_prompt(finding: Finding) -> bool:
    """Whether its positions count the prompt's tokens, not the output's."""
    return finding.id == "prompt"


def doubts(assessment: Assessment | None) -> list[Finding]:
    """The findings that hold something against the Task, gravest first."""
    return [found for found in assessment.concerns if found.status != Status.UNCHECKED] if assessment else []


def _lines(findings: Sequence[Finding]) -> tuple[str, ...]:
    return tuple(f"{f.id}: {f.message}" + (f" ({figure(f)})" if figure(f) else "") for f in findings)


def _rows(dossier: Dossier, status: RowStatus) -> tuple[str, ...]:
    return tuple(f"{check.id}: {check.detail}" for check in dossier.checks if check.status == status)


def headlines(dossier: Dossier) -> Iterator[Headline]:
    """Gravest first. A PASS leads only when nothing else is known."""
    verdict, assessment = dossier.verdict or "", dossier.assessment
    decision = assessment.decision if assessment else None
    stated = f"The stated verdict is {verdict or 'absent'}."
    # A summary with no compared position is read as REJECT, although it says nothing of any value.
    is_blind = dossier.uncompared is not None
    if failed := _rows(dossier, RowStatus.FAIL):
        yield Headline(tone="bad", title="Audit failed", text=stated, details=failed)
    if verdict in _REJECTED and not is_blind:
        yield Headline(tone="bad", title=verdict, text=_REJECTED[verdict])
    if assessment and decision == Decision.REJECTED:
        text = f"{stated} It compares logprobs only. The Verifier's own tests, which do not vote, found:"
        findings = [found for found in assessment.findings if found.status == Status.FAIL]
        yield Headline(tone="bad", title="Rejected by the assessment", text=text, details=_lines(findings))
    if is_blind:
        text = f"{stated} The chain gives that to a result with no compared token; it judges no value."
        yield Headline(
            tone="doubt", title="Nothing was compared", text=text, details=(str(dossier.uncompared),)
        )
    if verdict in _UNDECIDED:
        yield Headline(tone="doubt", title=verdict, text=_UNDECIDED[verdict])
    if assessment and decision == Decision.NEEDS_REVIEW:
        text = f"{stated} The Verifier's own tests, which do not vote, could not approve the Task:"
        yield Headline(tone="doubt", title="Needs review", text=text, details=_lines(assessment.concerns))
    if absent := _rows(dossier, RowStatus.UNAVAILABLE):
        yield Headline(tone="doubt", title="Audit incomplete", text=stated, details=absent)
    if verdict == "PASS" and not failed:
        unknown = "" if assessment else " No assessment is at hand to say how the tokens were chosen."
        text = f"The Worker's logprobs keep every PASS bound.{unknown}"
        yield Headline(tone="good", title=verdict, text=text)
    elif verdict not in ("PASS", *_REJECTED, *_UNDECIDED):
        yield Headline(tone="doubt", title="No verdict", text=stated)
