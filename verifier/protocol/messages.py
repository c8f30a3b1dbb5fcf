"""What a Verifier sends: its handraise, commit, reveal, and report of unavailable data."""

from collections.abc import Collection
from typing import Literal

from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import ZERO32, frame, hash_fields, hash_payload, u32, u64
from verifier.protocol.records import U32, U64, Address, Hash, Hex, Named, Record
from verifier.protocol.signed import Signed
from verifier.protocol.summary import MetricSummary
from verifier.protocol.values import Scope
from verifier.protocol.worker import EncryptionSlot


def result_commitment(scope: Scope, value_root: bytes, salt: bytes) -> bytes:
    """`commit_hash`. It binds our own values and the salt, and nothing of the Worker's."""
    return hash_fields("TRUEOPEN_RESULT_COMMITMENT_V3", *scope.round_items(), value_root, salt)


def _duty_items(chain_id: str, task_id: bytes, verify_round: int, operator: str) -> tuple[bytes, ...]:
    return chain_id.encode(), task_id, u32(verify_round), address_bytes(operator)


def commit_key(chain_id: str, task_id: bytes, verify_round: int, operator: str) -> bytes:
    return hash_fields("TRUEOPEN_COMMIT_KEY_V1", *_duty_items(chain_id, task_id, verify_round, operator))


class _DutyMessage(Signed):
    chain_id: str
    task_id: Hash
    verify_round: U32
    verifier_operator_address: Address
    service_authorization_nonce: U64
    expiry_height: U64

    def _items(self) -> tuple[bytes, ...]:
        duty = _duty_items(self.chain_id, self.task_id, self.verify_round, self.verifier_operator_address)
        return *duty, u64(self.service_authorization_nonce)


class VerifyCommit(_DutyMessage):
    """VerifyCommitV1."""

    schema_version: Literal[1] = 1
    commit_hash: Hash

    def signing_digest(self) -> bytes:
        items = u32(self.schema_version), *self._items(), self.commit_hash, u64(self.expiry_height)
        return hash_fields("TRUEOPEN_COMMIT_V1", *items)


class ResultReceipt(_DutyMessage):
    """ResultReceiptV3: the reveal. It holds the salt."""

    schema_version: Literal[3] = 3
    generation_params_digest: Hash
    metric_root: Hash
    metric_summary: MetricSummary
    aggregate_proof_hash: Hash
    verifier_evidence_bundle_hash: Hash
    verifier_evidence_manifest_size_bytes: U64
    salt: Hash
    verifier_value_root: Hash
    metric_leaf_count: U32
    verifier_evidence_key_commitment: EncryptionSlot = ZERO32

    def __repr_args__(self) -> list[tuple[str | None, object]]:
        return [(name, value) for name, value in super().__repr_args__() if name != "salt"]

    def _bundle_items(self) -> tuple[bytes, ...]:
        size = u64(self.verifier_evidence_manifest_size_bytes)
        return self.aggregate_proof_hash, self.verifier_evidence_bundle_hash, size

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_RESULT_V3",
            u32(self.schema_version),
            *self._items(),
            self.generation_params_digest,
            self.metric_root,
            self.metric_summary.encode(),
            *self._bundle_items(),
            self.salt,
            u64(self.expiry_height),
            self.verifier_value_root,
            u32(self.metric_leaf_count),
            self.verifier_evidence_key_commitment,
        )

    def payload_hash(
        self, task_hash: bytes, index: int, infer_receipt_hash: bytes, snapshot_hash: bytes
    ) -> bytes:
        """VerifierResultPayloadV2, which the chain derives. `index` is our place among the selected."""
        payload = frame(
            b"VERIFIER_RESULT_REVEAL_V2",
            self.chain_id.encode(),
            self.task_id,
            task_hash,
            u32(self.verify_round),
            u32(index),
            address_bytes(self.verifier_operator_address),
            infer_receipt_hash,
            snapshot_hash,
            self.generation_params_digest,
            self.verifier_value_root,
            self.metric_root,
            u32(self.metric_leaf_count),
            self.metric_summary.hash(),
            *self._bundle_items(),
            self.verifier_evidence_key_commitment,
        )
        return hash_payload("TRUEOPEN_VERIFIER_RESULT_PAYLOAD_V2", payload)


class Member(Record):
    """A node's place in a candidate pool."""

    candidate_pool_snapshot_id: Hash
    slot: U32
    slot_version: U64
    operator_address: Address


class Handraise(Signed):
    """VerifierHandraiseV1."""

    schema_version: Literal[1] = 1
    chain_id: str
    task_id: Hash
    verify_round: U32
    infer_receipt_hash: Hash
    output_hash: Hash
    model_id: Hash
    profile_version: U32
    member: Member
    duty: Literal[2] = 2
    service_authorization_nonce: U64
    expiry_height: U64
    recipient_pubkey: Hex = b""

    def signing_digest(self) -> bytes:
        member = self.member
        place = u32(member.slot), u64(member.slot_version), address_bytes(member.operator_address)
        return hash_fields(
            "TRUEOPEN_VERIFIER_HANDRAISE_V1",
            u32(self.schema_version),
            self.chain_id.encode(),
            self.task_id,
            u32(self.verify_round),
            self.infer_receipt_hash,
            self.output_hash,
            self.model_id,
            u32(self.profile_version),
            frame(member.candidate_pool_snapshot_id, *place),
            u32(self.duty),
            u64(self.service_authorization_nonce),
            u64(self.expiry_height),
            self.recipient_pubkey,
        )


class ReportReason(Named):
    """Why data is reported. The chain keeps it in no row or digest, and it decides no excuse."""

    BUILDER_UNAVAILABLE = 1
    WORKER_EVIDENCE_INVALID = 2


def builder_bitmap(unavailable: Collection[int], builders: int) -> bytes:
    """`unavailable` holds places in the Task's own list of Builders, which has `builders` entries."""
    if not unavailable or not all(0 <= index < builders for index in unavailable):
        raise ValueError(f"a report names at least one of the Task's {builders} Builders, and no other")
    return sum(1 << index for index in set(unavailable)).to_bytes((builders + 7) // 8, "little")


def named_builders(bitmap: bytes) -> frozenset[int]:
    bits = int.from_bytes(bitmap, "little")
    return frozenset(index for index in range(bits.bit_length()) if bits >> index & 1)


def report_digest(
    chain_id: str, task_id: bytes, verify_round: int, operator: str, bitmap: bytes, nonce: int
) -> bytes:
    duty = _duty_items(chain_id, task_id, verify_round, operator)
    return hash_fields("TRUEOPEN_DATA_UNAVAILABLE_REPORT_V1", *duty, bitmap, u64(nonce))
