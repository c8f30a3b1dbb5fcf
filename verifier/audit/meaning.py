"""What an audit proves and what it does not, given which rows passed."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from verifier.audit.rows import Check, RowStatus


@dataclass(frozen=True)
class Statement:
    rows: str  # patterns of ids; it stands when these pass and none of them is in doubt
    proved: str
    unproved: str = ""
    partial: bool = False  # some of the rows may be SKIPPED

    def stands(self, checks: Sequence[Check]) -> bool:
        patterns = self.rows.split()
        found = {check.status for check in checks if any(fnmatchcase(check.id, p) for p in patterns)}
        return found - ({RowStatus.SKIPPED} if self.partial else set()) == {RowStatus.PASS}


_ROUNDS = Statement(
    "round*",
    "Each reveal on the chain opens its commitment, and the round's outcome follows from the summaries.",
    "How the round ended. That takes a closed round, and a chain endpoint that still holds its records.",
    partial=True,
)
_CLOSED = Statement("round*_gate", "")
_STATED = (
    Statement(
        "task profile commit_hash aggregate_proof_hash bundle_hash verdict",
        "The commitment, the proof and the bundle fit the stated roots, and the verdict fits the summary.",
    ),
    Statement(
        "commit_signature reveal_signature",
        "The holder of the stated service key signed this commitment and this result.",
        "Who made the receipt. Without signatures, anyone can write a consistent one.",
    ),
    Statement(
        "thresholds model",
        "The thresholds and the model's identity are those of the manifest that the receipt names.",
        "The model's identity, or the thresholds: nothing in a receipt binds them without the manifest.",
    ),
    Statement(
        "chain_*",
        "The chain holds this Task, Profile, service key, commitment and result, if its endpoint is honest.",
        "That the Task, Profile and key are the chain's, or that it accepted the result. That takes --chain.",
    ),
)
_WHOLE = (
    Statement(
        "values verifier_value_root worker_values metric_root summary commit_hash",
        "Both sides' values are the committed ones, and every metric follows from them.",
        "That the metrics follow from the committed values.",
    ),
    Statement(
        "task_*",
        "The input, the output and the token ids are the ones that the Task and the Worker committed to.",
        "Which input, output and prompt the values belong to. That takes --task.",
    ),
    Statement(
        "replay",
        "The model gives the Verifier's values: see the replay row for how closely.",
        "That the Verifier's values came from the model. That takes --task and --replay.",
    ),
)
_OPENING = Statement(
    "opening_* commit_hash",
    "At this position, both values are the committed ones, and the metric leaf follows from them.",
    "That the opened values are the committed ones.",
)
_SAMPLING = (
    "That the Worker sampled these tokens or ran the user's prompt. The verdict compares logprobs only."
)
_UNBOUND = (
    "The assessment, the software stack or the timeline. They are the Verifier's word; nothing binds them."
)
_STATEMENTS = {"receipt": (*_WHOLE, *_STATED), "opening": (_OPENING, *_STATED), "task": ()}
_NEVER = {
    "receipt": (_UNBOUND, _SAMPLING),
    "opening": ("Anything about other positions, or that either value came from the model.", _UNBOUND),
    "task": (
        "That any Verifier ran the model, or that its summary follows from its values. Audit its receipt.",
        "That the endpoint is honest. Its answers come without proofs.",
        _SAMPLING,
    ),
}


def meaning(subject: str, checks: Sequence[Check]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """What is proved, and what is not."""
    standing = {statement: statement.stands(checks) for statement in _STATEMENTS[subject]}
    standing[_ROUNDS] = _ROUNDS.stands(checks) and _CLOSED.stands(checks)
    proved = tuple(statement.proved for statement, stands in standing.items() if stands)
    unproved = (statement.unproved for statement, stands in standing.items() if not stands)
    return proved, (*filter(None, unproved), *_NEVER[subject])
