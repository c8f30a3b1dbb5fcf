"""The rows that need a chain endpoint: a receipt against what was accepted, or a Task on its own."""

from dataclasses import dataclass
from typing import Any

from verifier.audit.dossier import RoundReport
from verifier.audit.evidence import Evidence
from verifier.audit.public import Duty, PublicTask, UnknownTask, read_public
from verifier.audit.recompute import revealed_fields, signatures_of
from verifier.audit.rounds import Tally, require_retained
from verifier.audit.rows import Check, NoSource, Rows, Status, expect, expect_equal, expect_fields
from verifier.errors import BadInput, InvalidEvidence, Unavailable
from verifier.network.chain.client import TASK
from verifier.protocol.framing import digest
from verifier.protocol.signed import Signed

_SOURCE = "the chain has"


def _by_hand(task_id: bytes) -> str:
    return f"Try another endpoint or an archive node, or read {TASK}/task/{task_id.hex()} there yourself."


@dataclass(frozen=True)
class _Both:
    evidence: Evidence
    answer: PublicTask | NoSource

    @property
    def chain(self) -> PublicTask:
        if isinstance(self.answer, NoSource):
            raise self.answer
        return self.answer

    @property
    def duty(self) -> Duty:
        receipt = self.evidence.receipt
        round_ = self.chain.rounds.get(receipt.verify_round)
        for duty in round_.duties if round_ else ():
            if duty.operator == receipt.verifier_address:
                return duty
        require_retained(self.chain)
        raise InvalidEvidence(
            "chain", f"the chain did not select this Verifier for round {receipt.verify_round}"
        )

    def absent(self, message: str) -> Exception:
        """A node writes its receipt before the reveal lands."""
        require_retained(self.chain)
        state = self.chain.rounds[self.evidence.receipt.verify_round].state
        if state and state.closed_height:
            return InvalidEvidence(
                "chain", f"the round closed, and the chain accepted no {message} of this Verifier"
            )
        return NoSource(
            f"the chain has no {message} of this Verifier yet", "Audit again once the round closes."
        )


_ACCEPTED: Rows[_Both] = Rows()


@_ACCEPTED.add("chain_task", "The Task's facts are the chain's")
def _task(both: _Both) -> None:
    stated = both.evidence.receipt.task
    expect_equal("task", stated, both.chain.facts.replace(verify_round=stated.verify_round), _SOURCE)


@_ACCEPTED.add("chain_profile", "The Profile and its thresholds are the chain's")
def _profile(both: _Both) -> None:
    expect_equal("profile", both.evidence.receipt.profile, both.chain.profile, _SOURCE)


@_ACCEPTED.add("chain_key", "The service key is the operator's")
def _key(both: _Both) -> None:
    signatures, key = signatures_of(both.evidence.receipt), both.chain.key
    if not key or key.service_authorization_nonce != signatures.commit.service_authorization_nonce:
        raise NoSource(
            "the operator's service key is no longer the one of this duty",
            "Ask an archive node for current_service_key at the commit's height.",
        )
    expect_equal("signatures.service_public_key", signatures.service_public_key, key.service_pubkey, _SOURCE)


def _expect_same_message(name: str, message: Signed, signing_digest: bytes, signature_digest: bytes) -> None:
    expect(message.signing_digest() == signing_digest, f"signatures.{name} is not the accepted message")
    is_same = digest(message.service_signature) == signature_digest
    expect(is_same, f"signatures.{name} has another signature than the accepted one")


@_ACCEPTED.add("chain_commit", "The chain accepted this commitment")
def _commit(both: _Both) -> str:
    receipt = both.evidence.receipt
    message, commit = signatures_of(receipt).commit, both.duty.commit
    if not commit:
        raise both.absent("commit")
    expect_equal("commit_hash", receipt.commit_hash, commit.commit_hash, _SOURCE)
    _expect_same_message("commit", message, commit.commit_signing_digest, commit.signature_digest)
    return f"at height {commit.commit_height}"


@_ACCEPTED.add("chain_reveal", "The chain accepted this result")
def _reveal(both: _Both) -> str:
    message, result = signatures_of(both.evidence.receipt).reveal, both.duty.result
    if not result:
        raise both.absent("reveal")
    expect_fields(result, revealed_fields(both.evidence), "the receipt gives", "the chain's ")
    _expect_same_message("reveal", message, result.result_receipt_signing_digest, result.signature_digest)
    return f"at height {result.accepted_height}"


def audit_against_chain(evidence: Evidence) -> tuple[list[Check], tuple[RoundReport, ...]]:
    receipt = evidence.receipt
    try:
        task = read_public(
            evidence.sources.chain, receipt.task_id, receipt.chain_id, receipt.verifier_address
        )
    except Unavailable as error:
        return _ACCEPTED.run(_Both(evidence, NoSource(error, _by_hand(receipt.task_id)))), ()
    checks = _ACCEPTED.run(_Both(evidence, task))
    if receipt.verify_round not in task.rounds:
        return checks, ()
    tally = Tally(task, task.rounds[receipt.verify_round])
    return checks + tally.checks(), (tally.report(),)


def audit_rounds(task_id: bytes, endpoints: tuple[str, ...]) -> tuple[list[Check], dict[str, Any]]:
    """The rows, and the dossier's other fields."""
    served = Check(id="chain_task", status=Status.PASS, claim="The chain serves the Task and its Profile")
    try:
        task = read_public(endpoints, task_id)
    except UnknownTask as error:
        raise BadInput(str(error)) from None
    except Unavailable as error:
        unserved = served.replace(status=Status.UNAVAILABLE, detail=str(error), by_hand=_by_hand(task_id))
        return [unserved], {"verdict": None}
    tallies = [Tally(task, round_) for round_ in task.rounds.values()]
    effective = task.rounds.get(task.effective_round)
    if not tallies:
        served = served.replace(detail="no Verifiers are selected")
    return [served, *(check for tally in tallies for check in tally.checks())], {
        "verdict": effective.state.verdict if effective and effective.state else None,
        "chain_id": task.facts.chain_id,
        "worker_address": task.facts.worker_address,
        "tokens": task.facts.generated_token_count,
        "timeline": tuple(event for tally in tallies for event in tally.timeline()),
        "metrics": tuple(card for tally in tallies for card in tally.scorecards()),
        "rounds": tuple(tally.report() for tally in tallies),
    }
