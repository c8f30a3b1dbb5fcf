"""The hashes that the chain keeps of a closed round, as its keeper derives them."""

from verifier.devnet.chain.state import Round
from verifier.protocol.addresses import address_bytes
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import ZERO32, frame, hash_fields, repeated, u32, u64
from verifier.protocol.judgment import RoundOutcome
from verifier.protocol.messages import commit_key

_SAMPLE_VERDICTS = {"PASS": 1, "REJECT": 2, "INCONCLUSIVE": 3}
_VERDICTS = {"PASS": 1, "FAIL": 2, "NO_CONSENSUS": 3, "VERIFY_FAILED": 6, "VERIFY_UNAVAILABLE": 8}
_FAILURE_CLASSES = {"NONE": 1, "INSUFFICIENT_VERIFIER": 2, "METRIC_THRESHOLD_BREACH": 3, "OBJECTIVE_FAULT": 4}


def round_id(facts: TaskFacts) -> bytes:
    return hash_fields(
        "TRUEOPEN_VERIFY_ROUND_ID_V1", facts.chain_id.encode(), facts.task_hash, u32(facts.verify_round)
    )


def open_height(round_: Round) -> int:
    return round_.selected_height if round_.number == 1 and round_.selected else round_.clock.opened


def close_deadline(round_: Round) -> int:
    return round_.verify_deadline or round_.clock.assignment_deadline


def closing_hashes(round_: Round) -> dict[str, bytes]:
    """The first two cover the winning cluster only, and are zero without one."""
    facts, outcome = round_.facts, round_.outcome
    assert outcome is not None
    references, judgments = [], []
    for index, operator in zip(outcome.members, round_.cluster, strict=True):
        accepted, vote = round_.reveals[operator], round_.votes[operator]
        key = commit_key(facts.chain_id, facts.task_id, round_.number, operator)
        reference = frame(u32(index), address_bytes(operator), key, accepted.message.signing_digest())
        judged = u32(_SAMPLE_VERDICTS[vote.verdict]), u64(accepted.height), u64(vote.count)
        references.append(reference)
        judgments.append(reference + frame(accepted.message.metric_summary.hash(), *judged))

    def over(domain: str, members: list[bytes]) -> bytes:
        scope = facts.chain_id.encode(), facts.task_id, u32(round_.number)
        return hash_fields(domain, *scope, u32(len(members)), repeated(members)) if members else ZERO32

    receipts = over("TRUEOPEN_RESULT_RECEIPT_REFS_V1", references)
    cluster = over("TRUEOPEN_CONSENSUS_CLUSTER_V1", judgments)
    whole = facts_hash(facts, outcome, open_height(round_), close_deadline(round_), receipts, cluster)
    return {
        "result_receipt_refs_hash": receipts,
        "consensus_cluster_hash": cluster,
        "round_facts_hash": whole,
    }


def facts_hash(
    facts: TaskFacts, outcome: RoundOutcome, opened: int, deadline: int, receipts: bytes, cluster: bytes
) -> bytes:
    return hash_fields(
        "TRUEOPEN_VERIFY_ROUND_FACTS_V1",
        facts.chain_id.encode(),
        facts.task_id,
        facts.task_hash,
        u32(facts.verify_round),
        u64(opened),
        u64(deadline),
        facts.infer_receipt_hash,
        receipts,
        cluster,
        u64(outcome.count),
        u32(_VERDICTS[outcome.verdict]),
        u32(_FAILURE_CLASSES[outcome.failure_class]),
        facts.profile_execution_snapshot_hash,
        facts.generation_params_digest,
    )


def facts_hash_or_zero(round_: Round | None) -> bytes:
    return closing_hashes(round_)["round_facts_hash"] if round_ and round_.outcome else ZERO32
