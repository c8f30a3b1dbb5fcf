"""secp256k1 as the chain uses it: a digest is signed as it is, into 64 bytes with a low S."""

from coincurve import PrivateKey, PublicKey
from coincurve.ecdsa import cdata_to_der, deserialize_compact

from verifier.protocol.addresses import address_text


def keccak256(data: bytes) -> bytes:
    from Crypto.Hash import keccak  # slow to import, and an audit never needs it

    return keccak.new(data=data, digest_bits=256).digest()


def account_address(public_key: bytes) -> str:
    return address_text(keccak256(PublicKey(public_key).format(compressed=False)[1:])[-20:])


def verify_signature(public_key: bytes, digest: bytes, signature: bytes) -> bool:
    """libsecp256k1 refuses a high S, and a zero or overflowing R or S."""
    if len(public_key) != 33 or len(signature) != 64:
        return False
    try:
        return PublicKey(public_key).verify(cdata_to_der(deserialize_compact(signature)), digest, hasher=None)
    except ValueError:
        return False


class SigningKey:
    """An operator or service key; a new random one by default. Its repr shows only the address."""

    def __init__(self, secret: bytes | None = None) -> None:
        self._key = PrivateKey(secret)
        self.public_key: bytes = self._key.public_key.format()
        self.address = account_address(self.public_key)

    def __repr__(self) -> str:
        return f"SigningKey({self.address})"

    @property
    def secret(self) -> bytes:
        return self._key.secret

    def sign(self, digest: bytes) -> bytes:
        return self._key.sign_recoverable(digest, hasher=None)[:64]
