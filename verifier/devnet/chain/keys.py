"""A participant's service key: the current one, the one before it, and the one that is to follow."""

from dataclasses import KW_ONLY, dataclass
from functools import lru_cache

from verifier.devnet.chain.rules import Unauthorized, demand
from verifier.protocol.signatures import account_address, verify_signature
from verifier.protocol.signed import Signed

FIRST_NONCE = 1
address_of = lru_cache(maxsize=256)(account_address)


@dataclass(frozen=True)
class Rotation:
    service_pubkey: bytes
    registered_height: int
    effective_height: int


@dataclass(frozen=True)
class RetiredKey:
    service_pubkey: bytes
    nonce: int
    retired_height: int


@dataclass
class Participant:
    operator: str
    service_pubkey: bytes
    registered_height: int
    _: KW_ONLY
    nonce: int = FIRST_NONCE
    revoked_height: int = 0
    pending: Rotation | None = None
    previous: RetiredKey | None = None

    @property
    def service_address(self) -> str:
        return address_of(self.service_pubkey)

    @property
    def is_active(self) -> bool:
        return not self.revoked_height

    def has_signed(self, nonce: int, digest: bytes, signature: bytes) -> bool:
        is_current = self.is_active and nonce == self.nonce
        return is_current and verify_signature(self.service_pubkey, digest, signature)

    def demand_signed(self, message: Signed, nonce: int) -> None:
        demand(self.is_active, "service key is not active", Unauthorized)
        demand(nonce == self.nonce, "service_authorization_nonce is not current", Unauthorized)
        demand(message.is_signed_by(self.service_pubkey), "invalid service signature", Unauthorized)
