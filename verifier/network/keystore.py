"""Keys on disk, in the Ethereum keystore format (Web3 Secret Storage, version 3) that Cortex uses too."""

import json
import os
import re
import sys
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field

from verifier.errors import BadInput
from verifier.files import read_bounded, sync_folder
from verifier.network.errors import quote
from verifier.network.identity import registration_digest, rotation_digest
from verifier.protocol.records import Address, Hex
from verifier.protocol.signatures import SigningKey, verify_signature
from verifier.stored import Document

PASSWORD_VARIABLE = "VERIFIER_KEY_PASSWORD"
MAX_FILE_BYTES = 64 << 10
MAX_NONCE = 2**64 - 2
SCRYPT_COST = 1 << 18  # geth's standard: 256 MiB and about a second
MAX_SCRYPT_WORK, MAX_PBKDF2_ROUNDS = 1 << 23, 10_000_000  # the first is n * r * p, or 1 GiB


def _keyfile() -> Any:
    """Importing it raises the recursion limit to 100,000, at which deeply nested JSON kills the process."""
    limit = sys.getrecursionlimit()
    from eth_keyfile import keyfile

    sys.setrecursionlimit(limit)
    return keyfile


class _Proof(Document):
    """A service key's consent to serve one operator on one chain. It holds no secret."""

    chain_id: str
    operator_address: Address
    service_pubkey: Hex
    service_key_proof: Hex

    def signing_digest(self) -> bytes:
        raise NotImplementedError

    @classmethod
    def of(cls, key: SigningKey, chain_id: str, operator: str, **terms: Any) -> Self:
        unsigned = cls(
            chain_id=chain_id,
            operator_address=operator,
            service_pubkey=key.public_key,
            service_key_proof=b"",
            **terms,
        )
        return unsigned.replace(service_key_proof=key.sign(unsigned.signing_digest()))

    def is_valid(self) -> bool:
        return verify_signature(self.service_pubkey, self.signing_digest(), self.service_key_proof)

    def require_for(self, chain_id: str, operator: str) -> None:
        if self.chain_id != chain_id:
            raise BadInput(
                f"the proof is for the chain {quote(self.chain_id)}, but this is {quote(chain_id)}"
            )
        if self.operator_address != operator:
            raise BadInput(
                f"the proof is for the operator {self.operator_address}, but this key is {operator}"
            )
        if not self.is_valid():
            raise BadInput("the proof's signature is not valid; make it again with `verifier keys prove`")


class KeyProof(_Proof):
    format: str = "verifier-key-proof"
    version: int = 1

    def signing_digest(self) -> bytes:
        return registration_digest(self.chain_id, self.operator_address, self.service_pubkey)


class RotationProof(_Proof):
    format: str = "verifier-rotation-proof"
    version: int = 1
    nonce: Annotated[int, Field(ge=1, le=MAX_NONCE)]  # of the key that this one replaces

    def signing_digest(self) -> bytes:
        return rotation_digest(self.chain_id, self.operator_address, self.service_pubkey, self.nonce)


def stored_password(file: Path | None) -> str | None:
    """The first line of the file if one is named, else the variable, else None."""
    if file is None:
        return os.environ.get(PASSWORD_VARIABLE)
    try:
        text = read_bounded(file, MAX_FILE_BYTES).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BadInput(f"{file} is not UTF-8 text") from None
    return text.partition("\n")[0].removesuffix("\r")


def parse_secret(text: str) -> SigningKey:
    if not (match := re.fullmatch(r"(?:0x)?([0-9a-f]{64})", text.strip().lower())):
        raise BadInput("a private key is 64 hex digits")
    try:
        return SigningKey(bytes.fromhex(match[1]))
    except ValueError:
        raise BadInput("these digits are not a secp256k1 private key") from None


def require_unused(path: Path) -> None:
    if path.exists() or path.is_symlink():
        raise BadInput(f"{path} already exists, and a key is never overwritten")


def save_key(path: Path, key: SigningKey, password: str, *, cost: int | None = None) -> None:
    """Durable, with mode 0600. Lower the `cost` only for a throwaway key."""
    if not password:
        raise BadInput("the password is empty")
    require_unused(path)
    document = _keyfile().create_keyfile_json(
        key.secret, _encoded(password), kdf="scrypt", iterations=cost or SCRYPT_COST
    )
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with os.fdopen(descriptor, "w") as file:
            json.dump(document, file)
            file.flush()
            os.fsync(descriptor)
    except BaseException:
        path.unlink()
        raise
    sync_folder(path.parent)


def load_key(path: Path, password: str) -> SigningKey:
    document = read_keystore(path)
    try:
        settings = document["crypto"]["kdfparams"]
        work = int(settings.get("n", 0)) * int(settings.get("r", 0)) * int(settings.get("p", 0))
        if work > MAX_SCRYPT_WORK or int(settings.get("c", 0)) > MAX_PBKDF2_ROUNDS:
            raise BadInput(f"{path} asks for more work to derive its key than any real keystore does")
        return SigningKey(_keyfile().decode_keyfile_json(document, _encoded(password)))
    except BadInput:
        raise
    except Exception as error:  # eth-keyfile validates little, so a damaged file can raise anything
        if "MAC mismatch" in str(error):
            raise BadInput(f"wrong password for {path}") from None
        raise BadInput(f"{path} is a damaged keystore, or uses an unknown cipher") from None


def read_keystore(path: Path) -> dict[str, Any]:
    try:
        parsed = json.loads(read_bounded(path, MAX_FILE_BYTES).decode("utf-8-sig"))
    except (ValueError, RecursionError):
        parsed = None
    document = {name.lower(): value for name, value in parsed.items()} if isinstance(parsed, dict) else {}
    if document.get("version") != 3 or "crypto" not in document:
        raise BadInput(f"{path} is not a version 3 keystore")
    return document


def _encoded(password: str) -> bytes:
    return password.encode(errors="surrogateescape")
