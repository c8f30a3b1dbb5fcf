"""The node's service keys: the one in force, and the one that a rotation brings."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

from verifier.errors import BadInput
from verifier.network.chain.client import Chain
from verifier.network.chain.views import ServiceKey
from verifier.network.identity import Identity
from verifier.network.keystore import load_key
from verifier.node.settings import Settings
from verifier.protocol.signatures import SigningKey


async def read_binding(chain: Chain, operator: str) -> ServiceKey:
    if binding := await chain.service_key(operator):
        return binding
    if (bond := await chain.bond(operator)) and bond.status == "TOMBSTONED":  # a ban deletes the binding
        raise BadInput(f"{operator} is banned for good")
    raise BadInput(f"{operator} is not registered; run `verifier operator register`")


class Keyring:
    """Given the password, it opens `key.next_keystore` when the chain names a key that it lacks.

    So a rotation needs no restart.
    """

    def __init__(self, keys: Sequence[SigningKey], password: str | None = None) -> None:
        self._keys = {key.public_key: key for key in keys}
        self._password = password
        self._tried: tuple[int, int] | None = None  # the file's time and size; unlocking takes a second
        self._next_keystore = "key.next_keystore is not in use"

    async def identify(self, settings: Settings, binding: ServiceKey) -> Identity:
        """With the key that the chain has in force."""
        if not binding.is_active:
            raise BadInput(f"the service key's status is {binding.status}, not ACTIVE")
        if not (key := await self._find(binding.service_pubkey, settings)):
            held = " and ".join(key.address for key in self._keys.values())
            raise BadInput(
                f"the operator's service key is {binding.service_address}, but the node holds {held}"
            )
        return Identity(settings.chain.id, settings.operator, key, binding.service_authorization_nonce)

    async def successor(self, settings: Settings, binding: ServiceKey) -> SigningKey | None:
        """The key of the pending rotation, if there is one."""
        if not (pending := binding.pending_rotation):
            return None
        if key := await self._find(pending.new_service_pubkey, settings):
            return key
        raise BadInput(
            f"a new service key takes over at block {pending.effective_height}, and the node lacks it: "
            f"{self._next_keystore}"
        )

    async def _find(self, public_key: bytes, settings: Settings) -> SigningKey | None:
        if public_key not in self._keys and self._password is not None:
            await asyncio.to_thread(self._open, settings.key.next_keystore, self._password)
        return self._keys.get(public_key)

    def _open(self, path: Path, password: str) -> None:
        try:
            status = path.stat()
            if self._tried != (version := (status.st_ctime_ns, status.st_size)):
                self._tried = version
                key = load_key(path, password)
                self._keys[key.public_key] = key
                self._next_keystore = f"{path} holds another key, {key.address}"
        except OSError:
            self._next_keystore = f"put its keystore at {path}, with the same password"
        except BadInput as error:
            self._next_keystore = str(error)
