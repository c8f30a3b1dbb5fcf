"""Messages that a service key signs. Their fields carry the protobuf names."""

from abc import abstractmethod
from typing import Self

from verifier.protocol.records import Hex, Record
from verifier.protocol.signatures import SigningKey, verify_signature


class Signed(Record):
    service_signature: Hex = b""

    @abstractmethod
    def signing_digest(self) -> bytes: ...

    def signed_with(self, key: SigningKey) -> Self:
        return self.replace(service_signature=key.sign(self.signing_digest()))

    def is_signed_by(self, public_key: bytes) -> bool:
        return verify_signature(public_key, self.signing_digest(), self.service_signature)
