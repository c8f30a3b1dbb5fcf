"""A Builder's view of the chain, and whom it lets in."""

import re
from dataclasses import replace
from functools import partial

from connectrpc.code import Code
from connectrpc.errors import ConnectError

from verifier.devnet.chain.keys import FIRST_NONCE
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.state import Round
from verifier.devnet.faults import BuilderFaults
from verifier.network.builders.objects import SERVICE, ObjectRef, RequestAuth
from verifier.network.convert import from_message
from verifier.network.identity import Identity
from verifier.network.proto.nexus_pb2 import TaskDataObjectRefV1, TaskDataRequestAuthV1
from verifier.protocol.signatures import SigningKey

EXPIRY_WINDOW_BLOCKS = 20  # the stricter of the two that real Builders use
_CODES = {
    "MALFORMED": Code.INVALID_ARGUMENT,
    "UNAUTHORIZED": Code.PERMISSION_DENIED,
    "NOT_FOUND": Code.NOT_FOUND,
    "CONFLICT": Code.ALREADY_EXISTS,
    "EXPIRED": Code.DEADLINE_EXCEEDED,
    "CAPACITY": Code.RESOURCE_EXHAUSTED,
    "HASH_MISMATCH": Code.DATA_LOSS,
    "RANGE_INVALID": Code.OUT_OF_RANGE,
    "NOT_READY": Code.UNAVAILABLE,
    "AUTHORITY_UNAVAILABLE": Code.UNAVAILABLE,
}


def data_error(name: str, reason: str) -> ConnectError:
    return ConnectError(_CODES[name], f"NEXUS_DATA_{name}: {reason}")


def insist(holds: object, name: str, reason: str) -> None:
    if not holds:
        raise data_error(name, reason)


def read_hash(text: str) -> bytes:
    insist(re.fullmatch("0x[0-9a-f]{64}", text), "MALFORMED", "a hash must be 0x and 64 lowercase hex digits")
    return bytes.fromhex(text[2:])


def read_ref(message: TaskDataObjectRefV1) -> ObjectRef:
    ids = [read_hash(text) for text in (message.task_hash, message.session_id, message.task_id)]
    insist(any(map(any, ids)) and read_hash(message.content_hash), "MALFORMED", "the ids are all zero")
    return from_message(message, ObjectRef)


class Access:
    def __init__(self, chain: Chain) -> None:
        self.chain = chain
        self.faults = BuilderFaults()
        self.identity = Identity(chain.params.chain_id, SigningKey().address, SigningKey(), FIRST_NONCE)
        self._spent: set[tuple[str, bytes]] = set()

    @property
    def address(self) -> str:
        return self.identity.operator

    @property
    def height(self) -> int:
        return self.chain.height - self.faults.lag_blocks

    def has_seen(self, height: int) -> bool:
        return 0 < height <= self.height

    def rotate_key(self) -> None:
        """At once. What it has signed already stays under the previous key."""
        listed, key = self.chain.hub.builders[self.address], SigningKey()
        self.chain.hub.replace_key(listed, key.public_key)
        self.identity = replace(self.identity, key=key, nonce=listed.nonce)

    def admit(
        self, message: TaskDataRequestAuthV1, method: str, body: bytes, task_id: bytes
    ) -> tuple[str, Round]:
        """The requester's operator address, and the round that it is selected for."""
        read_hash(message.body_digest)
        auth = from_message(message, RequestAuth)
        addressed = auth.chain_id, auth.builder_operator_address, auth.rpc_method, auth.body_digest
        expected = self.identity.chain_id, self.address, f"{SERVICE}/{method}", body
        insist(addressed == expected, "UNAUTHORIZED", "the signature is for another request")
        operator = auth.requester_address
        node = self.chain.hub.nodes.get(operator)
        signed = node and node.has_signed(
            auth.service_authorization_nonce, auth.signing_digest(), auth.signature
        )
        insist(signed, "UNAUTHORIZED", "not the current service key")
        task = self.chain.tasks.get(task_id)
        if task is None or task.compacted_height:
            raise data_error("AUTHORITY_UNAVAILABLE", "the task cannot be read")
        fresh = self.height <= auth.expiry_height <= self.height + EXPIRY_WINDOW_BLOCKS
        insist(fresh, "EXPIRED", f"expiry_height {auth.expiry_height} does not suit height {self.height}")
        for round_ in task.rounds.values():
            if operator in round_.selected and self.has_seen(round_.selected_height):
                self._spend(operator, auth.request_nonce)
                return operator, round_
        raise data_error("UNAUTHORIZED", "requester is not a selected verifier")

    def _spend(self, operator: str, request_nonce: bytes) -> None:
        spent = operator, request_nonce
        insist(spent not in self._spent, "UNAUTHORIZED", "request nonce already used")
        self._spent.add(spent)
        self.chain.at(self.chain.height + EXPIRY_WINDOW_BLOCKS + 1, partial(self._spent.discard, spent))
