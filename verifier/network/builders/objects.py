"""How a Builder's objects are named, and what is signed to read or store one."""

from enum import IntEnum
from typing import Literal, Self

from verifier.protocol.addresses import address_bytes
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import frame, hash_fields, optional, u32, u64
from verifier.protocol.profile import EvidenceKind
from verifier.protocol.records import U32, U64, Address, Hash, Hex, Record
from verifier.protocol.signed import Signed

SERVICE = "/nexus.v1.IngressAPI"
READY = 2  # an object's readiness; before that it is STORED, 1


class ObjectKind(IntEnum):
    INPUT = 1
    OUTPUT = 2
    EVIDENCE_MANIFEST = 3
    EVIDENCE_ARTIFACT = 4


class ProducerKind(IntEnum):
    WORKER = 1
    VERIFIER = 2


class ObjectRef(Record):
    """TaskDataObjectRefV1. The last four fields are set for evidence only."""

    task_hash: Hash
    session_id: Hash
    task_id: Hash
    object_kind: ObjectKind
    content_hash: Hash
    evidence_producer_kind: U32 = 0
    verify_round: U32 = 0
    producer_operator: Address | None = None
    evidence_kind: U32 = 0

    @classmethod
    def _of(cls, facts: TaskFacts, kind: ObjectKind, content_hash: bytes) -> Self:
        return cls(
            task_hash=facts.task_hash,
            session_id=facts.session_id,
            task_id=facts.task_id,
            object_kind=kind,
            content_hash=content_hash,
        )

    @classmethod
    def input(cls, facts: TaskFacts) -> Self:
        return cls._of(facts, ObjectKind.INPUT, facts.input_hash)

    @classmethod
    def output(cls, facts: TaskFacts) -> Self:
        return cls._of(facts, ObjectKind.OUTPUT, facts.output_hash)

    @classmethod
    def worker_manifest(cls, facts: TaskFacts, kind: EvidenceKind) -> Self:
        """Named by the Worker's commitment, and always of round 1."""
        commitment = facts.commitment(kind).evidence_hash_or_root
        return cls._of(facts, ObjectKind.EVIDENCE_MANIFEST, commitment).replace(
            evidence_producer_kind=ProducerKind.WORKER,
            verify_round=1,
            producer_operator=facts.worker_address,
            evidence_kind=kind,
        )

    @classmethod
    def verifier_manifest(cls, facts: TaskFacts, operator: str, bundle_hash: bytes) -> Self:
        return cls._of(facts, ObjectKind.EVIDENCE_MANIFEST, bundle_hash).replace(
            evidence_producer_kind=ProducerKind.VERIFIER,
            verify_round=facts.verify_round,
            producer_operator=operator,
            evidence_kind=EvidenceKind.VERIFIER_VALUE_OPENING,
        )

    def artifact(self, content_hash: bytes) -> Self:
        """An artifact that this manifest lists."""
        return self.replace(object_kind=ObjectKind.EVIDENCE_ARTIFACT, content_hash=content_hash)

    def encode(self) -> bytes:
        return frame(
            self.task_hash,
            self.session_id,
            self.task_id,
            u32(self.object_kind),
            self.content_hash,
            u32(self.evidence_producer_kind),
            u32(self.verify_round),
            optional(address_bytes(self.producer_operator) if self.producer_operator else None),
            u32(self.evidence_kind),
        )


class ByteRange(Record):
    offset: U64
    length: U64


def metadata_body(ref: ObjectRef) -> bytes:
    return hash_fields("TRUEOPEN_TASK_DATA_METADATA_BODY_V2", ref.encode())


def fetch_body(ref: ObjectRef, span: ByteRange | None) -> bytes:
    framed = None if span is None else frame(u64(span.offset), u64(span.length))
    return hash_fields("TRUEOPEN_TASK_DATA_FETCH_BODY_V2", ref.encode(), optional(framed))


def upload_body(ref: ObjectRef, size_bytes: int, media_type: str = "") -> bytes:
    items = ref.encode(), u64(size_bytes), media_type.encode()
    return hash_fields("TRUEOPEN_TASK_DATA_UPLOAD_BODY_V2", *items)


def finalize_body(
    task_hash: bytes,
    session_id: bytes,
    task_id: bytes,
    verify_round: int,
    operator: str,
    signing_digest: bytes,
    signature_digest: bytes,
) -> bytes:
    """The two digests are the result receipt's: what was signed, and SHA-256 of the signature."""
    duty = task_hash, session_id, task_id, u32(verify_round), address_bytes(operator)
    return hash_fields(
        "TRUEOPEN_TASK_DATA_FINALIZE_VERIFIER_BODY_V2", *duty, signing_digest, signature_digest
    )


class RequestAuth(Record):
    """TaskDataRequestAuthV1. The requester is an operator, whose service key signs."""

    schema_version: Literal[1] = 1
    chain_id: str
    builder_operator_address: Address
    rpc_method: str
    body_digest: Hash
    requester_kind: Literal[2] = 2
    requester_address: Address
    service_authorization_nonce: U64
    request_nonce: Hash
    expiry_height: U64
    signature: Hex = b""

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_TASK_DATA_REQUEST_V1",
            u32(self.schema_version),
            self.chain_id.encode(),
            address_bytes(self.builder_operator_address),
            self.rpc_method.encode(),
            self.body_digest,
            u32(self.requester_kind),
            address_bytes(self.requester_address),
            u64(self.service_authorization_nonce),
            self.request_nonce,
            u64(self.expiry_height),
        )


class StorageConfirmation(Signed):
    """BuilderStorageConfirmationV1: our proof that a Builder took the bundle."""

    schema_version: Literal[1] = 1
    chain_id: str
    builder_operator_address: Address
    service_authorization_nonce: U64
    object_ref: ObjectRef
    size_bytes: U64
    artifact_total_size_bytes: U64
    retention_until_height: U64

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_BUILDER_STORAGE_CONFIRMATION_V2",
            u32(self.schema_version),
            self.chain_id.encode(),
            address_bytes(self.builder_operator_address),
            u64(self.service_authorization_nonce),
            self.object_ref.encode(),
            u64(self.size_bytes),
            u64(self.artifact_total_size_bytes),
            u64(self.retention_until_height),
        )
