"""Logging in to NATS: a throwaway Ed25519 key, which the service key vouches for."""

from base64 import b32encode, urlsafe_b64encode
from binascii import crc_hqx
from typing import Literal

import nacl.signing

from verifier.network.convert import to_message
from verifier.network.identity import Identity, Participant
from verifier.network.proto.bus_pb2 import NatsUserBindingV1
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import hash_fields, u32, u64
from verifier.protocol.records import U64, Address
from verifier.protocol.signed import Signed


def nkey_text(prefix: bytes, key: bytes) -> str:
    """Base32 of a prefix, the key, and their CRC-16/XMODEM."""
    return b32encode(prefix + key + crc_hqx(prefix + key, 0).to_bytes(2, "little")).decode().rstrip("=")


def _base64url(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")


class NatsUser:
    def __init__(self, seed: bytes | None = None) -> None:
        self._key = nacl.signing.SigningKey(seed) if seed else nacl.signing.SigningKey.generate()
        self.public_text = nkey_text(b"\xa0", bytes(self._key.verify_key))

    def sign_nonce(self, nonce: str) -> bytes:
        return _base64url(self._key.sign(nonce.encode()).signature).encode()


class NatsUserBinding(Signed):
    """NatsUserBindingV1."""

    schema_version: Literal[1] = 1
    chain_id: str
    participant_type: Participant = Participant.CORTEX
    operator_address: Address
    service_authorization_nonce: U64
    nats_user_pubkey: str
    issued_at_unix_ms: U64

    def signing_digest(self) -> bytes:
        return hash_fields(
            "TRUEOPEN_NATS_USER_BINDING_V1",
            u32(self.schema_version),
            self.chain_id.encode(),
            u32(self.participant_type),
            address_bytes(self.operator_address),
            u64(self.service_authorization_nonce),
            self.nats_user_pubkey.encode(),
            u64(self.issued_at_unix_ms),
        )

    def token(self) -> str:
        return "trueopen-nub1." + _base64url(to_message(self, NatsUserBindingV1).SerializeToString())


def bind_user(identity: Identity, user: NatsUser, now_ms: int) -> NatsUserBinding:
    return NatsUserBinding(
        chain_id=identity.chain_id,
        operator_address=identity.operator,
        service_authorization_nonce=identity.nonce,
        nats_user_pubkey=user.public_text,
        issued_at_unix_ms=now_ms,
    ).signed_with(identity.key)
