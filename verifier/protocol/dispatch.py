"""The signed messages of a Builder's dispatch stream. The handraise is in `messages`."""

from typing import Literal

from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import frame, hash_fields, repeated, u32, u64
from verifier.protocol.records import U32, U64, Address, Hash, Items, Record
from verifier.protocol.signed import Signed


class StreamBinding(Signed):
    """DispatchStreamBindingV1: an operator's first frame, good for one connection to one Builder."""

    schema_version: Literal[1] = 1  # not signed
    chain_id: str
    builder_operator: Address
    cortex_operator: Address
    service_authorization_nonce: U64
    stream_nonce: Hash

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_DISPATCH_STREAM_BIND_V1",
            self.chain_id.encode(),
            address_bytes(self.builder_operator),
            address_bytes(self.cortex_operator),
            u64(self.service_authorization_nonce),
            self.stream_nonce,
        )


class Signer(Record):
    """BuilderMessageBindingV1: which Builder signed, and under which of its keys."""

    chain_id: str
    builder_address: Address
    service_authorization_nonce: U64

    def encode(self) -> bytes:
        nonce = u64(self.service_authorization_nonce)
        return frame(self.chain_id.encode(), address_bytes(self.builder_address), nonce)


class BuilderMessage(Signed):
    """Only a hint, even when it is authentic. Every fact that we sign comes from the chain."""

    task_id: Hash
    task_hash: Hash
    output_hash: Hash
    verify_round: U32
    binding: Signer


class OpenVerify(BuilderMessage):
    """OpenVerifyV1: a Builder holds a Task's data and calls for Verifiers."""

    model_id: Hash
    profile_version: U32
    infer_receipt_hash: Hash
    worker_operator_address: Address

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_OPEN_VERIFY_V1",
            self.task_id,
            self.task_hash,
            self.model_id,
            u32(self.profile_version),
            self.infer_receipt_hash,
            self.output_hash,
            address_bytes(self.worker_operator_address),
            u32(self.verify_round),
            self.binding.encode(),
        )


class SelectedVerifier(Record):
    operator_address: Address
    slot: U32 = 0
    slot_version: U64 = 0

    def encode(self) -> bytes:
        return frame(address_bytes(self.operator_address), u32(self.slot), u64(self.slot_version))


class AssignmentNotice(BuilderMessage):
    """VerifierAssignmentNotifyV1: a Builder has seen the selection. A height not yet set is 0."""

    verifiers: Items[SelectedVerifier]
    open_verify_height: U64
    commit_deadline_height: U64
    reveal_deadline_height: U64
    verify_deadline_height: U64

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_VERIFIER_ASSIGNMENT_NOTIFY_V1",
            self.task_id,
            self.task_hash,
            u32(self.verify_round),
            repeated([verifier.encode() for verifier in self.verifiers]),
            self.output_hash,
            u64(self.open_verify_height),
            u64(self.commit_deadline_height),
            u64(self.reveal_deadline_height),
            u64(self.verify_deadline_height),
            self.binding.encode(),
        )


class ResultNotice(Signed):
    """VerifyResultSubmittedNoticeV1: asks a Builder to read the Task again. It holds no commit or salt."""

    task_id: Hash
    task_hash: Hash
    verify_round: U32
    commit_key: Hash
    operator_address: Address
    service_authorization_nonce: U64

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_VERIFY_RESULT_SUBMITTED_NOTICE_V1",
            self.task_id,
            self.task_hash,
            u32(self.verify_round),
            self.commit_key,
            address_bytes(self.operator_address),
            u64(self.service_authorization_nonce),
        )
