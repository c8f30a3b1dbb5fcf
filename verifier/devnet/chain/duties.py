"""When the chain accepts a handraise, a commit, a reveal, a report or value evidence."""

from verifier.devnet.chain.draws import is_eligible
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.params import MAX_EVIDENCE_POSITIONS
from verifier.devnet.chain.rules import (
    Conflict,
    Effect,
    Refused,
    TooEarly,
    Unauthorized,
    demand,
    no_effect,
)
from verifier.devnet.chain.state import Accepted, Proof, Round
from verifier.errors import InvalidEvidence
from verifier.protocol.framing import ZERO32
from verifier.protocol.judgment import Vote, judge
from verifier.protocol.messages import Handraise, Member, ResultReceipt, VerifyCommit, result_commitment
from verifier.protocol.value_evidence import ContradictionKind, ValueEvidence, judge_evidence


def member(chain: Chain, round_: Round, operator: str) -> Member:
    return Member(
        candidate_pool_snapshot_id=round_.terms.pool.id,
        slot=chain.hub.node(operator).slot,
        slot_version=1,
        operator_address=operator,
    )


def accept_handraise(chain: Chain, hand: Handraise, builder: str | None = None) -> Effect:
    """`builder` proposes it, and so vouches that it holds the Task's data, but only if the hand is new."""
    round_, operator = chain.round(hand.task_id, hand.verify_round), hand.member.operator_address
    _demand_current(chain, hand, operator)
    demand(round_.window is not None, "verifier window is not drawn yet", TooEarly)
    is_open = chain.height <= round_.clock.proposal_close and not round_.selected
    demand(is_open, "builder proposal window has closed")
    demand(operator in (round_.window or ()), "operator is not in the verifier window", Unauthorized)
    demand(hand.member == member(chain, round_, operator), "member does not match the candidate pool")
    for name in ("infer_receipt_hash", "output_hash", "model_id", "profile_version"):
        demand(getattr(hand, name) == getattr(round_.facts, name), f"{name} does not match the task")
    demand(not hand.recipient_pubkey, "recipient_pubkey must be empty")
    demand(builder is None or builder in round_.builders, "submitter is not a Task Builder", Unauthorized)
    demand(is_eligible(chain.hub, round_, operator), "operator is no longer eligible")

    def apply() -> None:
        if operator not in round_.hands:
            round_.hands.append(operator)
            chain.hub.nodes[operator].hands.add(round_.seat)
            round_.attesters |= {builder} if builder else set()

    return no_effect if operator in round_.hands else apply


def accept_commit(chain: Chain, commit: VerifyCommit) -> Effect:
    round_, operator = chain.round(commit.task_id, commit.verify_round), commit.verifier_operator_address
    if first := round_.commits.get(operator):
        demand(first.message == commit, "conflicting verify commit replay", Conflict)
        return no_effect
    _demand_selected(round_, operator)
    _demand_committing(round_)
    _demand_current(chain, commit, operator)
    demand(commit.commit_hash != ZERO32, "commit_hash must not be zero")

    def apply() -> None:
        round_.commits.setdefault(
            operator, Accepted(commit, chain.height, commit.service_authorization_nonce)
        )
        if len(round_.commits) == len(round_.selected) and not round_.reveal_height:
            chain.begin_reveal(round_)

    return apply


def accept_reveal(chain: Chain, reveal: ResultReceipt) -> Effect:
    round_, operator = chain.round(reveal.task_id, reveal.verify_round), reveal.verifier_operator_address
    if first := round_.reveals.get(operator):
        demand(first.message == reveal, "conflicting verify result replay", Conflict)
        return no_effect
    _demand_selected(round_, operator)
    demand(not round_.closed_height, "task is not accepting verifier results: the round has closed")
    demand(round_.reveal_height, "task is not accepting verifier results", TooEarly)
    _demand_current(chain, reveal, operator)
    demand(operator in round_.commits, "accepted verifier commit is required before result")
    vote = _vote(round_, reveal)
    opened = result_commitment(round_.facts.verifier_scope(operator), reveal.verifier_value_root, reveal.salt)
    opens = opened == round_.commits[operator].message.commit_hash
    demand(opens, "result receipt does not open verifier commitment")

    def apply() -> None:
        round_.reveals.setdefault(
            operator, Accepted(reveal, chain.height, reveal.service_authorization_nonce)
        )
        round_.votes.setdefault(operator, vote)
        if len(round_.reveals) == len(round_.selected):
            chain.close(round_)

    return apply


def accept_message(chain: Chain, message: VerifyCommit | ResultReceipt) -> Effect:
    return (
        accept_commit(chain, message) if isinstance(message, VerifyCommit) else accept_reveal(chain, message)
    )


def accept_report(chain: Chain, task_id: bytes, verify_round: int, bitmap: bytes, submitter: str) -> Effect:
    """A report names no operator: the sender's service address says whose it is."""
    round_ = chain.round(task_id, verify_round)
    nodes = [chain.hub.nodes[operator] for operator in round_.selected]
    senders = {node.service_address: node for node in nodes if node.is_active}
    demand(submitter in senders, "submitter is not the service address of a selected verifier", Unauthorized)
    node, builders = senders[submitter], len(round_.builders)
    _demand_committing(round_)
    demand(node.operator not in round_.commits, "verifier has already committed")
    if first := round_.reports.get(node.operator):
        demand(first.message == bitmap, "conflicting data unavailable report replay", Conflict)
        return no_effect
    demand(len(bitmap) == (builders + 7) // 8, "bitmap length does not match the Task's Builders")
    demand(0 < int.from_bytes(bitmap, "little") < 1 << builders, "bitmap is empty or has spare bits set")
    return lambda: round_.reports.update({node.operator: Accepted(bitmap, chain.height, node.nonce)})


def accept_value_evidence(chain: Chain, evidence: ValueEvidence) -> Effect:
    """Anyone may send it. It jails at settlement, and leaves the verdict as it is."""
    task, round_ = chain.task(evidence.task_id), chain.round(evidence.task_id, evidence.verify_round)
    demand(round_.reveal_height, "the round's reveal phase has not begun", TooEarly)
    demand(chain.height <= task.evidence_close_height, "the value evidence window has closed")
    target = evidence.target_operator_address
    reveal = round_.reveals[target].message if target in round_.reveals else None
    try:
        shown = judge_evidence(evidence, round_.facts, round_.profile, reveal, MAX_EVIDENCE_POSITIONS)
    except InvalidEvidence as error:
        raise Refused(f"invalid value evidence: {error.reason}") from None
    against_worker = [one for one in shown if one.kind == ContradictionKind.WORKER_VALUES_INVALID]
    faulted = round_.facts.worker_address if against_worker else target
    proofs = {one.position: Proof(one, chain.height) for one in against_worker or shown}
    proofs |= round_.contradicted.get(faulted, {})
    demand(len(proofs) <= MAX_EVIDENCE_POSITIONS, "too many positions are stored for this operator")
    return lambda: round_.contradicted.update({faulted: proofs})


def _demand_selected(round_: Round, operator: str) -> None:
    demand(round_.selected, "verifier assignment unavailable", TooEarly)
    demand(operator in round_.selected, "verifier is not selected for this round", Unauthorized)


def _demand_committing(round_: Round) -> None:
    """The commit deadline's own block ends with a reveal phase or a closed round."""
    demand(not (round_.reveal_height or round_.closed_height), "commit deadline has passed")


def _demand_current(chain: Chain, message: Handraise | VerifyCommit | ResultReceipt, operator: str) -> None:
    demand(message.chain_id == chain.params.chain_id, "chain_id does not match")
    demand(chain.height <= message.expiry_height, "credential has expired")
    chain.hub.node(operator).demand_signed(message, message.service_authorization_nonce)


def _vote(round_: Round, reveal: ResultReceipt) -> Vote:
    facts, profile, summary = round_.facts, round_.profile, reveal.metric_summary
    same_params = reveal.generation_params_digest == facts.generation_params_digest
    demand(same_params, "generation_params_digest does not match task assignment")
    same_count = summary.leaf_count == reveal.metric_leaf_count == facts.generated_token_count
    demand(same_count, "metric leaf count does not match the accepted infer receipt")
    hashes = (
        "metric_root",
        "aggregate_proof_hash",
        "verifier_evidence_bundle_hash",
        "verifier_value_root",
        "salt",
    )
    for name in hashes:
        demand(getattr(reveal, name) != ZERO32, f"{name} must not be zero")
    demand(reveal.verifier_evidence_manifest_size_bytes, "the manifest's size must not be zero")
    try:
        return Vote(judge(summary, profile.metrics, profile.verification_thresholds), summary.leaf_count)
    except InvalidEvidence as error:
        raise Refused(f"metric summary does not fit the profile: {error.reason}") from None
