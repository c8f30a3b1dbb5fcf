"""What a Worker commits to: its output, its token ids, its values, and the receipt over them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Annotated, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import AfterValidator

from verifier.errors import require
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import ZERO32, frame, hash_fields, repeated, u32, u64
from verifier.protocol.generation import FinishReason, strictly_ascending
from verifier.protocol.profile import EvidenceKind
from verifier.protocol.records import U64, Address, Hash, Items, Record
from verifier.protocol.signed import Signed
from verifier.protocol.trees import mmr_root
from verifier.protocol.values import Scope

MAX_TOKEN_IDS = 8_388_607


def _unencrypted(value: bytes) -> bytes:
    if value != ZERO32:
        raise ValueError("an encryption slot must be 32 zero bytes")
    return value


def _a_ticket(value: bytes) -> bytes:
    if value == ZERO32:
        raise ValueError("a ticket's hash is never 32 zero bytes")
    return value


EncryptionSlot = Annotated[Hash, AfterValidator(_unencrypted)]
TicketHash = Annotated[Hash, AfterValidator(_a_ticket)]  # names the Builder's offer that the Worker accepted


def derive_task_id(session_id: bytes, order_sequence: int) -> bytes:
    return hash_fields("TRUEOPEN_TASK_ID_V1", session_id, u64(order_sequence))


def split_chunks(data: bytes, lengths: Sequence[int]) -> list[bytes]:
    return [data[start:end] for start, end in pairwise(accumulate(lengths, initial=0))]


def output_hash(chunks: Sequence[bytes]) -> bytes:
    if not chunks:
        raise ValueError("an empty output is one chunk of no bytes")
    return mmr_root("TRUEOPEN_OUTPUT_MMR_V1", chunks)


def output_chunk_digest(chain_id: str, task_hash: bytes, ticket: bytes, sequence: int, root: bytes) -> bytes:
    return hash_fields("TRUEOPEN_OUTPUT_CHUNK_V1", chain_id.encode(), task_hash, ticket, u64(sequence), root)


def output_end_digest(
    chain_id: str, task_hash: bytes, ticket: bytes, last: int, root: bytes, reason: FinishReason
) -> bytes:
    items = chain_id.encode(), task_hash, ticket, u64(last), root, u32(FinishReason(reason))
    return hash_fields("TRUEOPEN_OUTPUT_FIN_V1", *items)


def input_token_count(encoded_size: int, generated_count: int) -> int:
    """From the committed size of the two token artifacts, which the chain does not check."""
    ids, spare_bytes = divmod(encoded_size - 8, 4)
    count = ids - generated_count
    if spare_bytes or not 1 <= count <= MAX_TOKEN_IDS or generated_count > MAX_TOKEN_IDS:
        raise ValueError(f"{encoded_size:,} bytes do not hold a prompt and {generated_count:,} generated ids")
    return count


def encode_token_ids(ids: ArrayLike) -> bytes:
    array = np.asarray(ids, ">u4")
    return u32(len(array)) + array.tobytes()


def decode_token_ids(data: bytes, name: str) -> NDArray[np.uint32]:
    count = int.from_bytes(data[:4])
    require(count <= MAX_TOKEN_IDS, "token-format", f"{name} holds {count} ids; the most is {MAX_TOKEN_IDS}")
    require(len(data) == 4 + 4 * count, "token-format", f"{name} states {count} ids in {len(data)} bytes")
    return np.frombuffer(data, ">u4", offset=4).astype(np.uint32)


def input_token_ids_hash(artifact: bytes) -> bytes:
    return hash_fields("TRUEOPEN_INPUT_TOKEN_IDS_V1", artifact)


def generated_token_ids_hash(artifact: bytes) -> bytes:
    return hash_fields("TRUEOPEN_GENERATED_TOKEN_IDS_V1", artifact)


@dataclass(frozen=True)
class TokenOpening:
    """The preimage of the token commitment, less the finish reason, which no artifact states."""

    scope: Scope
    generation_params_digest: bytes
    evidence_schema_hash: bytes
    output_hash: bytes
    output_size_bytes: int
    output_leaf_count: int
    generated_token_count: int
    input_token_ids_hash: bytes
    generated_token_ids_hash: bytes
    input_token_ids_size_bytes: int
    generated_token_ids_size_bytes: int

    def commitment(self, finish_reason: FinishReason) -> bytes:
        return hash_fields(
            "TRUEOPEN_WORKER_TOKEN_COMMITMENT_V1",
            u32(1),
            *self.scope.worker_items(),
            self.generation_params_digest,
            self.evidence_schema_hash,
            self.output_hash,
            u64(self.output_size_bytes),
            u64(self.output_leaf_count),
            u32(finish_reason),
            u64(self.generated_token_count),
            self.input_token_ids_hash,
            self.generated_token_ids_hash,
            u64(self.input_token_ids_size_bytes),
            u64(self.generated_token_ids_size_bytes),
        )


def value_commitment(scope: Scope, evidence_schema_hash: bytes, value_root: bytes, size: int) -> bytes:
    items = *scope.worker_items(), evidence_schema_hash, value_root, u64(size)
    return hash_fields("TRUEOPEN_WORKER_VALUE_COMMITMENT_V3", u32(3), *items)


class EvidenceCommitment(Record):
    evidence_kind: EvidenceKind
    evidence_hash_or_root: Hash
    encoded_size_bytes: U64


def _in_order_of_kind(items: tuple[EvidenceCommitment, ...]) -> tuple[EvidenceCommitment, ...]:
    strictly_ascending(tuple(int(item.evidence_kind) for item in items))
    return items


EvidenceCommitments = Annotated[Items[EvidenceCommitment], AfterValidator(_in_order_of_kind)]


def evidence_commitments_hash(commitments: EvidenceCommitments) -> bytes:
    items = [
        frame(u32(item.evidence_kind), item.evidence_hash_or_root, u64(item.encoded_size_bytes))
        for item in _in_order_of_kind(commitments)
    ]
    return hash_fields("TRUEOPEN_INFER_EVIDENCE_COMMITMENTS_V1", u32(len(items)), repeated(items))


class InferReceipt(Signed):
    """InferReceiptV3. Its signing digest is the chain's `infer_receipt_hash`."""

    schema_version: Literal[3] = 3
    chain_id: str
    task_id: Hash
    task_hash: Hash
    worker_operator_address: Address
    service_authorization_nonce: U64
    generation_params_digest: Hash
    output_hash: Hash
    output_size_bytes: U64
    required_evidence_commitments: EvidenceCommitments
    expiry_height: U64
    generated_token_count: U64
    output_leaf_count: U64
    output_key_commitment: EncryptionSlot = ZERO32
    worker_token_key_commitment: EncryptionSlot = ZERO32
    worker_value_key_commitment: EncryptionSlot = ZERO32
    ciphertext_output_root: EncryptionSlot = ZERO32
    # None only in a Task stored under wire v0.3. A Builder's message always has the field, if empty.
    dispatch_ticket_hash: TicketHash | None = None

    def signing_digest(self) -> bytes:
        return self.digest_over(evidence_commitments_hash(self.required_evidence_commitments))

    def digest_over(self, commitments_hash: bytes) -> bytes:
        return hash_fields(
            "TRUEOPEN_INFER_RECEIPT_V3",
            u32(self.schema_version),
            self.chain_id.encode(),
            self.task_id,
            self.task_hash,
            address_bytes(self.worker_operator_address),
            u64(self.service_authorization_nonce),
            self.generation_params_digest,
            self.output_hash,
            u64(self.output_size_bytes),
            commitments_hash,
            u64(self.expiry_height),
            u64(self.generated_token_count),
            u64(self.output_leaf_count),
            *[ZERO32] * 4,
            *([self.dispatch_ticket_hash] if self.dispatch_ticket_hash else []),
        )
