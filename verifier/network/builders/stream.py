"""One connection's dispatch stream: its binding, cursors, acknowledgements and keepalives."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from google.protobuf.message import Message

from verifier.network.builders.connect import ConnectError
from verifier.network.convert import decode, to_message
from verifier.network.errors import Malformed
from verifier.network.hedge import together
from verifier.network.identity import Identity
from verifier.network.proto import dispatch_pb2 as wire
from verifier.network.proto import task_pb2
from verifier.protocol.dispatch import ResultNotice, StreamBinding
from verifier.protocol.messages import Handraise

MAX_FRAME_BYTES = 1 << 20
MAX_FRAMES_PER_SECOND = 10_000
MISSED_PROBES = 3

Frame = wire.DispatchStreamFrameV1
Outgoing = Handraise | ResultNotice


class Stream:
    """Nothing here waits for the chain or the model: a Builder cuts off a node that is slow to echo."""

    def __init__(
        self,
        builder: str,
        identity: Identity,
        write: Callable[[Message], None],
        read: AsyncIterator[bytes],
        probe_seconds: float,
    ) -> None:
        self.identity = identity
        self.bound = asyncio.Event()  # nothing acknowledges a binding, but any frame shows that it holds
        self.on_acknowledged: Callable[[Outgoing], object] = lambda message: None
        self._write, self._read, self._probe_seconds = write, read, probe_seconds
        self._nonce = secrets.token_bytes(32)
        self._sent = self._received = 0  # the last cursors
        self._unacknowledged: dict[int, Outgoing] = {}  # by cursor
        self._probe = self._last_probe = self._last_echo = 0
        binding = StreamBinding(
            chain_id=identity.chain_id,
            builder_operator=builder,
            cortex_operator=identity.operator,
            service_authorization_nonce=identity.nonce,
            stream_nonce=self._nonce,
        )
        self._send(binding=to_message(binding.signed_with(identity.key), wire.DispatchStreamBindingV1))

    def send(self, message: Outgoing) -> None:
        self._sent += 1
        self._unacknowledged[self._sent] = message
        if isinstance(message, Handraise):
            hand = to_message(message, task_pb2.VerifierHandraiseV1)
            self._send(cursor=self._sent, verifier_handraise=hand)
        else:
            notice = to_message(message, wire.VerifyResultSubmittedNoticeV1)
            self._send(cursor=self._sent, verify_result_submitted=notice)

    def acknowledge(self, cursor: int) -> None:
        """This covers every earlier frame too. The Builder will not send any of them again."""
        self._send(ack=wire.StreamAckV1(acked_cursor=cursor))

    async def run(self, take: Callable[[Frame], None]) -> None:
        """Give `take` each numbered frame, until the stream ends. Its end is always an error."""
        await together(self._listen(take), self._keep_probing())

    async def _listen(self, take: Callable[[Frame], None]) -> None:
        count = 0
        async for data in self._read:
            self._receive(decode(data, wire.DispatchStreamResponse).frame, take)
            self.bound.set()
            if (count := count + 1) % 100 == 0:
                await asyncio.sleep(100 / MAX_FRAMES_PER_SECOND)
        raise ConnectError("unavailable", "it ended the stream")

    async def _keep_probing(self) -> None:
        """Only an echo shows that the link is alive. Ticks are counted, so a pause of ours costs one."""
        unanswered = 0
        while unanswered < MISSED_PROBES:
            if not self._probe:
                # Ours are even and a Builder's are odd, so neither side takes a probe for an echo.
                self._probe = self._last_probe = max(time.time_ns() // 2_000_000 * 2, self._last_probe + 2)
                self._send(keepalive=wire.StreamKeepaliveV1(sent_at_ms=self._probe))
            await asyncio.sleep(self._probe_seconds)
            unanswered = unanswered + 1 if self._probe else 0
        raise TimeoutError

    def _receive(self, frame: Frame, take: Callable[[Frame], None]) -> None:
        if frame.stream_nonce != self._nonce:
            raise Malformed("a frame belongs to another stream")
        kind = frame.WhichOneof("message")
        expected = 0 if kind in ("ack", "keepalive") else self._received + 1
        if frame.cursor != expected:
            raise Malformed(f"a frame has the cursor {frame.cursor}, not {expected}")
        if kind == "ack":
            self._acknowledged(frame.ack.acked_cursor)
        elif kind == "keepalive":
            self._echo(frame.keepalive.sent_at_ms)
        else:
            self._received += 1
            take(frame)

    def _acknowledged(self, cursor: int) -> None:
        if cursor > self._sent:
            raise Malformed(f"it acknowledges the cursor {cursor}, but we have sent {self._sent}")
        while self._unacknowledged and (oldest := next(iter(self._unacknowledged))) <= cursor:
            self.on_acknowledged(self._unacknowledged.pop(oldest))

    def _echo(self, value: int) -> None:
        if value == self._probe:
            self._probe = 0
        elif value > self._last_echo:
            self._last_echo = value
            self._send(keepalive=wire.StreamKeepaliveV1(sent_at_ms=value))

    def _send(self, **fields: Any) -> None:
        self._write(wire.DispatchStreamRequest(frame=Frame(stream_nonce=self._nonce, **fields)))
