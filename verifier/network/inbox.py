"""Which announcements are believed: those signed, once, by a Builder in office."""

import time
from collections import OrderedDict

from verifier.network.builders.candidacy import Announcement
from verifier.network.chain.client import Chain
from verifier.network.chain.views import ServiceKey
from verifier.network.convert import decode, from_message
from verifier.network.envelope import Envelope, Kind, OpenVerify, unix_ms, unseal
from verifier.network.errors import Malformed
from verifier.network.identity import Participant
from verifier.network.proto.bus_pb2 import OpenVerifyV1
from verifier.protocol.framing import hash_fields

# Two entries an envelope, which is valid for about a minute: enough for 500 announcements a second.
MAX_REMEMBERED = 65_536
CACHE_SECONDS = 30


class Inbox:
    def __init__(self, chain: Chain, chain_id: str) -> None:
        self._chain = chain
        self._chain_id = chain_id
        self._seen: OrderedDict[bytes, int] = OrderedDict()  # to the time of expiry, oldest first
        self._keys: dict[str, ServiceKey] = {}
        self._builders: tuple[str, ...] = ()
        self._fresh_until = 0.0

    async def admit(self, subject: str, data: bytes) -> Announcement:
        """Raises Malformed with the check that failed, or Unavailable if the chain cannot be asked."""
        envelope = unseal(data, subject, Kind.OPEN_VERIFY, self._chain_id, unix_ms())
        sender = envelope.sender_operator_address
        if time.monotonic() > self._fresh_until:
            self._keys, self._builders, self._fresh_until = {}, (), time.monotonic() + CACHE_SECONDS
        await self._check_signature(envelope)
        self._remember(envelope)
        call = from_message(decode(envelope.payload, OpenVerifyV1), OpenVerify)
        if Kind.OPEN_VERIFY.subject(call.task_id) != subject:
            raise Malformed("the announcement names another Task than its subject")
        if sender not in self._builders:
            self._builders = await self._chain.builder_set()
        if sender not in self._builders:
            raise Malformed(f"{sender} is not in the Builder set")
        return Announcement(sender, call.task_id, call.verify_round, call.model_id, call.profile_version)

    async def _check_signature(self, envelope: Envelope) -> None:
        sender, nonce = envelope.sender_operator_address, envelope.service_authorization_nonce
        key = self._keys.get(sender)
        if not key or key.service_authorization_nonce < nonce:
            key = await self._chain.service_key(sender, Participant.BUILDER)
        if not key or not key.is_active or key.service_authorization_nonce != nonce:
            raise Malformed(f"the envelope does not use an active service key of {sender}")
        self._keys[sender] = key
        if not envelope.is_signed_by(key.service_pubkey):
            raise Malformed(f"the envelope is not signed by {sender}")

    def _remember(self, envelope: Envelope) -> None:
        sender = envelope.sender_operator_address.encode()
        marks = (
            hash_fields("id", sender, envelope.message_id.encode()),
            hash_fields("nonce", sender, envelope.nonce),
        )
        if any(mark in self._seen for mark in marks):
            raise Malformed("the envelope was seen before")
        self._seen.update(dict.fromkeys(marks, envelope.expires_at_unix_ms))
        long_expired = unix_ms() - 10_000
        while self._seen and (
            len(self._seen) > MAX_REMEMBERED or next(iter(self._seen.values())) < long_expired
        ):
            self._seen.popitem(last=False)
