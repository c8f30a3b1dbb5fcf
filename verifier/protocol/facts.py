"""What the chain says about a Task. Everything that a Builder serves is checked against it."""

from verifier.protocol.profile import EvidenceKind
from verifier.protocol.records import U32, U64, Address, Hash, Record
from verifier.protocol.values import Scope
from verifier.protocol.worker import EvidenceCommitment, EvidenceCommitments, TicketHash, input_token_count


class TaskFacts(Record):
    chain_id: str
    verify_round: U32
    # From the Task query.
    task_id: Hash
    session_id: Hash
    order_sequence: U64
    task_hash: Hash
    input_hash: Hash
    model_id: Hash
    profile_version: U32
    worker_address: Address
    profile_execution_snapshot_hash: Hash
    evidence_schema_hash: Hash
    generation_params_digest: Hash
    dispatch_ticket_hash: TicketHash | None = None  # None in a Task stored under wire v0.3
    # From the InferReceipt query.
    infer_receipt_hash: Hash
    output_hash: Hash
    output_size_bytes: U64
    output_leaf_count: U64
    generated_token_count: U64
    required_evidence_commitments: EvidenceCommitments

    @property
    def _token_bytes(self) -> int:
        sizes = {item.evidence_kind: item.encoded_size_bytes for item in self.required_evidence_commitments}
        return sizes.get(EvidenceKind.WORKER_TOKEN_OPENING, 0)

    @property
    def token_count(self) -> int:
        """Prompt and output together, from the size of their two artifacts."""
        return max(0, self._token_bytes // 4 - 2)

    @property
    def input_token_count(self) -> int | None:
        """None if the receipt's sizes fit no prompt. No honest Worker commits to such a Task."""
        try:
            return input_token_count(self._token_bytes, self.generated_token_count)
        except ValueError:
            return None

    def verifier_scope(self, operator: str) -> Scope:
        return Scope(
            chain_id=self.chain_id,
            task_id=self.task_id,
            task_hash=self.task_hash,
            verify_round=self.verify_round,
            operator=operator,
        )

    def worker_scope(self) -> Scope:
        return self.verifier_scope(self.worker_address).replace(verify_round=1)

    def commitment(self, kind: EvidenceKind) -> EvidenceCommitment:
        return next(item for item in self.required_evidence_commitments if item.evidence_kind == kind)
