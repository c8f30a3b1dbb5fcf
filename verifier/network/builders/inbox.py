"""Which of one Builder's announcements and notices are believed: those that it signed for this chain."""

import asyncio
import math
import time
from collections import OrderedDict

from verifier.errors import Unavailable
from verifier.network.builders.stream import Frame
from verifier.network.chain.client import Chain
from verifier.network.chain.views import ServiceKey
from verifier.network.convert import from_message
from verifier.network.errors import Advice, BuilderError, Malformed, quote
from verifier.network.identity import Participant
from verifier.protocol.dispatch import AssignmentNotice, OpenVerify

KINDS: dict[str | None, type[OpenVerify | AssignmentNotice]] = {
    "open_verify": OpenVerify,
    "verifier_assignment": AssignmentNotice,
}
KEY_SECONDS = 30  # how long a revocation can go unnoticed
RETRY_SECONDS = 0.5  # the least time between two readings of the key
MAX_REMEMBERED = 4096


class Inbox:
    def __init__(self, chain: Chain, chain_id: str, builder: str) -> None:
        self._chain, self._chain_id, self._builder = chain, chain_id, builder
        self._key: ServiceKey | None = None
        self._read_at = -math.inf
        self._seen: OrderedDict[tuple[type, bytes, int], None] = OrderedDict()  # the oldest first

    async def admit(self, frame: Frame) -> OpenVerify | AssignmentNotice | None:
        """None for a repeat, or a frame that is not for a Verifier. Malformed names a failed check."""
        kind = frame.WhichOneof("message")
        if not kind or kind not in KINDS:
            return None
        message = from_message(getattr(frame, kind), KINDS[kind])
        signer, subject = message.binding, (type(message), message.task_id, message.verify_round)
        if subject in self._seen:
            return None
        if signer.chain_id != self._chain_id:
            raise Malformed(f"it is for the chain {quote(signer.chain_id)}")
        if signer.builder_address != self._builder or not message.verify_round:
            raise Malformed("it names another Builder, or no round")
        nonce = signer.service_authorization_nonce
        public_key = (await self.key(nonce)).public_key_for(nonce)
        if not public_key or not message.is_signed_by(public_key):
            raise Malformed("it is not signed by the Builder's current or previous key")
        self._seen[subject] = None
        if len(self._seen) > MAX_REMEMBERED:
            self._seen.popitem(last=False)
        return message

    async def key(self, nonce: int = 0) -> ServiceKey:
        """The Builder's key, read again if it is old or `nonce` is newer. This waits out a chain's outage."""
        key = self._key
        is_stale = time.monotonic() > self._read_at + KEY_SECONDS
        if not key or not key.is_active or is_stale or nonce > key.service_authorization_nonce:
            key = self._key = await self._read_key()
        if not key.is_active:
            reason = f"its service key is {quote(key.status)}, not ACTIVE"
            raise BuilderError(self._builder, "key", reason, Advice.NEXT_BUILDER)
        return key

    async def _read_key(self) -> ServiceKey:
        while True:
            await asyncio.sleep(max(0, self._read_at + RETRY_SECONDS - time.monotonic()))
            self._read_at = time.monotonic()
            try:
                if key := await self._chain.service_key(self._builder, Participant.BUILDER):
                    return key
            except Unavailable:
                continue
