"""The signed envelope around every message on the bus."""

import secrets
import time
from enum import IntEnum
from typing import Literal
from uuid import UUID

from verifier.network.convert import decode, from_message, to_message
from verifier.network.errors import Malformed
from verifier.network.identity import Identity, Participant
from verifier.network.proto.bus_pb2 import BusEnvelopeV1
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import hash_fields, hash_payload, u32, u64
from verifier.protocol.records import U32, U64, Address, Hash, Hex, Record
from verifier.protocol.signed import Signed

MAX_ENVELOPE_BYTES = 1 << 20
LIFETIME_MS, MAX_LIFETIME_MS, CLOCK_SKEW_MS = 30_000, 60_000, 2_000
STREAM = "TRUEOPEN_TASK"


class Kind(IntEnum):
    """The number is both `kind` and `payload_type`."""

    OPEN_VERIFY = 5
    HANDRAISE = 6
    VERIFY_RESULT = 8

    @property
    def prefix(self) -> str:
        return "trueopen." + {5: "verify.open", 6: "handraise.verifier", 8: "verify-result"}[self]

    @property
    def sender(self) -> Participant:
        return Participant.BUILDER if self == Kind.OPEN_VERIFY else Participant.CORTEX

    def subject(self, task_id: bytes) -> str:
        return f"{self.prefix}.{task_id.hex()}"


class OpenVerify(Record):
    """OpenVerifyV1: a Builder's call for Verifiers. It is a hint; the facts come from the chain."""

    task_id: Hash
    task_hash: Hash
    model_id: Hex
    profile_version: U32
    infer_receipt_hash: Hash
    output_hash: Hash
    worker_operator_address: Address
    verify_round: U32


class Envelope(Signed):
    """BusEnvelopeV1."""

    schema_version: Literal[1] = 1
    chain_id: str
    subject: str
    kind: U32
    sender_participant_type: Participant
    sender_operator_address: Address
    service_authorization_nonce: U64
    message_id: str
    nonce: Hash
    issued_at_unix_ms: U64
    expires_at_unix_ms: U64
    payload_type: U32
    payload: Hex
    payload_digest: Hash

    def __repr_args__(self) -> list[tuple[str | None, object]]:
        """A reveal's payload holds the salt."""
        return [(name, value) for name, value in super().__repr_args__() if name != "payload"]

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_BUS_ENVELOPE_V2",
            u32(self.schema_version),
            self.chain_id.encode(),
            self.subject.encode(),
            u32(self.kind),
            u32(self.sender_participant_type),
            address_bytes(self.sender_operator_address),
            u64(self.service_authorization_nonce),
            self.message_id.encode(),
            self.nonce,
            u64(self.issued_at_unix_ms),
            u64(self.expires_at_unix_ms),
            u32(self.payload_type),
            self.payload_digest,
        )

    def encode(self) -> bytes:
        return to_message(self, BusEnvelopeV1).SerializeToString()


def payload_digest(payload: bytes) -> bytes:
    return hash_payload("TRUEOPEN_BUS_PAYLOAD_V2", payload)


def unix_ms() -> int:
    return time.time_ns() // 1_000_000


def _uuid7(now_ms: int) -> str:
    """RFC 9562: the time, the version, 12 random bits, the variant, and 62 more."""
    return str(UUID(int=now_ms << 80 | 7 << 76 | secrets.randbits(12) << 64 | 2 << 62 | secrets.randbits(62)))


def seal(sender: Identity, kind: Kind, task_id: bytes, payload: bytes, now_ms: int) -> Envelope:
    return Envelope(
        chain_id=sender.chain_id,
        subject=kind.subject(task_id),
        kind=kind,
        sender_participant_type=kind.sender,
        sender_operator_address=sender.operator,
        service_authorization_nonce=sender.nonce,
        message_id=_uuid7(now_ms),
        nonce=secrets.token_bytes(32),
        issued_at_unix_ms=now_ms,
        expires_at_unix_ms=now_ms + LIFETIME_MS,
        payload_type=kind,
        payload=payload,
        payload_digest=payload_digest(payload),
    ).signed_with(sender.key)


def unseal(data: bytes, subject: str, kind: Kind, chain_id: str, now_ms: int) -> Envelope:
    """The checks that need no chain. The caller goes on to the signature, then replay, then the payload."""
    if len(data) > MAX_ENVELOPE_BYTES:
        raise Malformed(f"the envelope has {len(data):,} bytes; the limit is {MAX_ENVELOPE_BYTES:,}")
    envelope = from_message(decode(data, BusEnvelopeV1), Envelope)
    issued, expires = envelope.issued_at_unix_ms, envelope.expires_at_unix_ms
    stated = (
        subject.rpartition(".")[0],
        envelope.kind,
        envelope.payload_type,
        envelope.sender_participant_type,
    )
    for holds, reason in (
        (envelope.subject == subject, "names another subject than it arrived on"),
        (stated == (kind.prefix, kind, kind, kind.sender), "has a kind or sender unfit for its subject"),
        (envelope.chain_id == chain_id, "is for another chain"),
        (0 < expires - issued <= MAX_LIFETIME_MS, "has an invalid lifetime"),
        (issued <= now_ms + CLOCK_SKEW_MS, "was issued in the future; check this host's clock"),
        (now_ms <= expires + CLOCK_SKEW_MS, "has expired; check this host's clock"),
        (envelope.payload_digest == payload_digest(envelope.payload), "does not match its payload's digest"),
    ):
        if not holds:
            raise Malformed(f"the envelope {reason}")
    return envelope
