"""Who we are on the network: messages name the operator, and the service key signs them."""

from dataclasses import dataclass

from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import hash_fields, u32, u64
from verifier.protocol.records import Named
from verifier.protocol.signatures import SigningKey


class Participant(Named):
    CORTEX = 1  # a Worker or a Verifier
    BUILDER = 2


@dataclass(frozen=True)
class Identity:
    chain_id: str
    operator: str
    key: SigningKey
    nonce: int  # service_authorization_nonce, which changes only when the key is rotated


def registration_digest(chain_id: str, operator: str, service_public_key: bytes) -> bytes:
    """What a service key signs to prove that it agrees to serve this operator. The first nonce is 1."""
    items = _consent(chain_id, operator, service_public_key)
    return hash_fields("TRUEOPEN_SERVICE_REGISTRATION_V1", *items, u64(1))


def rotation_digest(chain_id: str, operator: str, new_public_key: bytes, nonce: int) -> bytes:
    """What a new key signs to take over from the key with this `nonce`."""
    items = _consent(chain_id, operator, new_public_key)
    return hash_fields("TRUEOPEN_SERVICE_KEY_ROTATION_V1", *items, u64(nonce), u64(nonce + 1))


def _consent(chain_id: str, operator: str, public_key: bytes) -> tuple[bytes, ...]:
    return chain_id.encode(), u32(Participant.CORTEX), address_bytes(operator), public_key
