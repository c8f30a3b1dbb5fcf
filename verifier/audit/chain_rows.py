"""The rows that need a chain endpoint: a receipt against what was accepted, or a Task on its own."""

from dataclasses import dataclass
from typing import Any

from verifier.audit.dossier import RoundReport
from verifier.audit.evidence import Exhibit, Sources
from verifier.audit.public import Participation, PublicTask, UnknownTask, read_public
from verifier.audit.recompute import key_field, revealed_fields, signatures_of
from verifier.audit.rounds import Tally, require_retained
from verifier.audit.rows import Check, NoSource, Rows, RowStatus, expect, expect_equal, expect_fields
from verifier.errors import BadInput, InvalidEvidence, Unavailable
from verifier.network.chain.client import TASK
from verifier.protocol.framing import digest
from verifier.protocol.signed import Signed

_SOURCE = "the chain has"


def _by_hand(task_id: bytes) -> str:
    return f"Try another endpoint or an archive node, or read {TASK}/task/0x{task_id.hex()} there yourself."


@dataclass(frozen=True)
class _Both:
    exhibit: Exhibit
    answer: PublicTask | NoSource

    @property
    def chain(self) -> PublicTask:
        if isinstance(self.answer, NoSource):
            raise self.answer
        return self.answer

    @property
    def participation(self) -> Participation:
        receipt = self.exhibit.receipt
        round_ = self.chain.rounds.get(receipt.verify_round)
        for participation in round_.participations if round_ else ():
            if participation.operator == receipt.verifier_address:
                return participation
        require_retained(self.chain)
        raise InvalidEvidence(
            "chain", f"the chain did not select this Verifier for round {receipt.verify_round}"
        )

    def absent(self, message: str) -> Exception:
        """A node writes its receipt before the reveal lands."""
        require_retained(self.chain)
        state = self.chain.rounds[self.exhibit.receipt.verify_round].state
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
    stated = both.exhibit.receipt.task
    expect_equal("task", stated, both.chain.facts.replace(verify_round=stated.verify_round), _SOURCE)


@_ACCEPTED.add("chain_profile", "The Profile and its thresholds are the chain's")
def _profile(both: _Both) -> None:
    expect_equal("profile", both.exhibit.receipt.profile, both.chain.profile, _SOURCE)


@_ACCEPTED.add("chain_key", "The service key is the operator's")
def _key(both: _Both) -> None:
    signatures, key = signatures_of(both.exhibit.receipt), both.chain.key
    lost = []
    for name in ("commit", "reveal"):
        if known := key and key.public_key_for(getattr(signatures, name).service_authorization_nonce):
            field = key_field(signatures, name)
            expect_equal(f"signatures.{field}", getattr(signatures, field), known, _SOURCE)
        else:
            lost.append(name)
    if lost:
        raise NoSource(
            f"the key that signed the {lost[0]} is neither the operator's current one nor the one before",
            f"Ask an archive node for current_service_key at the {lost[0]}'s height.",
        )


def _expect_same_message(name: str, message: Signed, signing_digest: bytes, signature_digest: bytes) -> None:
    expect(message.signing_digest() == signing_digest, f"signatures.{name} is not the accepted message")
    is_same = digest(message.service_signature) == signature_digest
    expect(is_same, f"signatures.{name} has another signature than the accepted one")


@_ACCEPTED.add("chain_commit", "The chain accepted this commitment")
def _commit(both: _Both) -> str:
    receipt = both.exhibit.receipt
    message, commit = signatures_of(receipt).commit, both.participation.commit
    if not commit:
        raise both.absent("commit")
    expect_equal("commit_hash", receipt.commit_hash, commit.commit_hash, _SOURCE)
    _expect_same_message("commit", message, commit.commit_signing_digest, commit.signature_digest)
    return f"at height {commit.commit_height}"


@_ACCEPTED.add("chain_reveal", "The chain accepted this result")
def _reveal(both: _Both) -> str:
    message, result = signatures_of(both.exhibit.receipt).reveal, both.participation.result
    if not result:
        raise both.absent("reveal")
    expect_fields(result, revealed_fields(both.exhibit), "the receipt gives", "the chain's ")
    _expect_same_message("reveal", message, result.result_receipt_signing_digest, result.signature_digest)
    return f"at height {result.accepted_height}"


def audit_against_chain(exhibit: Exhibit) -> tuple[list[Check], tuple[RoundReport, ...]]:
    receipt = exhibit.receipt
    try:
        task = read_public(exhibit.sources, receipt.task_id, receipt.chain_id, receipt.verifier_address)
    except Unavailable as error:
        return _ACCEPTED.run(_Both(exhibit, NoSource(error, _by_hand(receipt.task_id)))), ()
    checks = _ACCEPTED.run(_Both(exhibit, task))
    if receipt.verify_round not in task.rounds:
        return checks, ()
    tally = Tally(task, task.rounds[receipt.verify_round])
    return checks + tally.checks(), (tally.report(),)


def audit_rounds(task_id: bytes, sources: Sources) -> tuple[list[Check], dict[str, Any]]:
    """The rows, and the dossier's other fields."""
    served = Check(id="chain_task", status=RowStatus.PASS, claim="The chain serves the Task and its Profile")
    try:
        task = read_public(sources, task_id)
    except UnknownTask as error:
        raise BadInput(str(error)) from None
    except Unavailable as error:
        unserved = served.replace(status=RowStatus.UNAVAILABLE, detail=str(error), by_hand=_by_hand(task_id))
        return [unserved], {"verdict": None}
    tallies = [Tally(task, round_) for round_ in task.rounds.values()]
    effective = task.rounds.get(task.effective_round)
    if not tallies:
        served = served.replace(detail="no Verifiers are selected")
    reports = {tally.round.facts.verify_round: tally.report() for tally in tallies}
    deciding = reports.get(task.effective_round)
    cluster = [seat for seat in deciding.verifiers if seat.in_cluster] if deciding else []
    is_blind = cluster and all(seat.compared_nothing for seat in cluster)
    return [served, *(check for tally in tallies for check in tally.checks())], {
        "verdict": effective.state.verdict if effective and effective.state else None,
        "uncompared": "no Verifier of the winning cluster compared any token" if is_blind else None,
        "chain_id": task.facts.chain_id,
        "worker_address": task.facts.worker_address,
        "tokens": task.facts.generated_token_count,
        "timeline": tuple(event for tally in tallies for event in tally.timeline()),
        "metrics": tuple(card for tally in tallies for card in tally.scorecards()),
        "rounds": tuple(reports.values()),
    }
