"""A Builder's side of one dispatch stream: cursors, acknowledgements and keepalives.

This shares no code with the node's side, so that each checks the other's reading of the rules.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError

from verifier.network.proto import dispatch_pb2 as wire

Frame = wire.DispatchStreamFrameV1
MISSED_PROBES = 3


def insist_on(holds: object, reason: str) -> None:
    if not holds:
        raise ConnectError(Code.INVALID_ARGUMENT, f"dispatch stream protocol error: {reason}")


class Session:
    def __init__(self, operator: str, stream_nonce: bytes, key_nonce: int) -> None:
        self.operator, self.stream_nonce, self.key_nonce = operator, stream_nonce, key_nonce
        self.sent = self.received = self.acknowledged = 0  # the last cursors
        self.echoes = 0  # of our probes
        self._queue: asyncio.Queue[Frame | ConnectError | None] = asyncio.Queue()
        self._probe = self._last_probe = self._last_echo = 0

    @property
    def backlog(self) -> int:
        return self._queue.qsize()

    def put(self, **fields: Any) -> None:
        """Any frame at all, so that a test can break the rules."""
        fields.setdefault("stream_nonce", self.stream_nonce)
        self._queue.put_nowait(Frame(**fields))

    def send(self, **message: Any) -> int:
        self.sent += 1
        self.put(cursor=self.sent, **message)
        return self.sent

    def end(self, error: ConnectError | None) -> None:
        self._queue.put_nowait(error)

    async def responses(self) -> AsyncIterator[wire.DispatchStreamResponse]:
        while (item := await self._queue.get()) is not None:
            if isinstance(item, ConnectError):
                raise item
            yield wire.DispatchStreamResponse(frame=item)

    def check(self, frame: Frame) -> str:
        """The kind of a frame that is in its place."""
        kind, size = frame.WhichOneof("message"), frame.ByteSize()
        frame.DiscardUnknownFields()
        insist_on(frame.ByteSize() == size, "unknown fields")
        insist_on(frame.stream_nonce == self.stream_nonce, "stream_nonce is not the bound one")
        if kind in ("ack", "keepalive"):
            insist_on(not frame.cursor, f"{kind} with a cursor")
            insist_on(frame.ack.acked_cursor <= self.sent, "ack of a cursor that was not sent")
        else:
            insist_on(kind in ("verifier_handraise", "verify_result_submitted"), f"unexpected frame {kind}")
            insist_on(frame.cursor == self.received + 1, f"cursor {frame.cursor} after {self.received}")
            self.received += 1
        return str(kind)

    def keepalive(self, value: int) -> None:
        if self._probe and value == self._probe:
            self._probe, self.echoes = 0, self.echoes + 1
            return
        insist_on(value % 2 == 0, "an odd keepalive that is no echo")
        if value > self._last_echo:
            self._last_echo = value
            self.put(keepalive={"sent_at_ms": value})

    async def keep_probing(self, seconds: float) -> None:
        missed = 0
        while missed < MISSED_PROBES:
            await asyncio.sleep(seconds)
            if self._probe:
                missed += 1
            else:
                self._probe = self._last_probe = max(int(time.time() * 1000) | 1, self._last_probe + 2)
                self.put(keepalive={"sent_at_ms": self._probe})
                missed = 0
        self.end(ConnectError(Code.UNAVAILABLE, "dispatch stream keepalive timeout"))
