"""The Connect protocol's client side, with binary protobuf: HTTP/1.1 for calls, HTTP/2 for a stream."""

import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from functools import cached_property
from typing import NoReturn

import httpx
from google.protobuf.message import Message
from pydantic import Field

from verifier.errors import Unavailable
from verifier.network.builders import http2
from verifier.network.chain.endpoint import parse
from verifier.network.errors import Malformed, quote
from verifier.network.http import body_pieces, pinned_tls, read_body
from verifier.protocol.framing import u32
from verifier.protocol.records import Record

END_OF_STREAM = 0x02
STREAMING = {"Content-Type": "application/connect+proto"}
MAX_ERROR_BYTES = 64 << 10
# Only these are ever reported, so that a server cannot invent labels for our metrics.
CODES = frozenset(
    {
        *("canceled", "unknown", "invalid_argument", "deadline_exceeded", "not_found", "already_exists"),
        *("permission_denied", "resource_exhausted", "failed_precondition", "aborted", "out_of_range"),
        *("unimplemented", "internal", "unavailable", "data_loss", "unauthenticated"),
    }
)


class ConnectError(Unavailable):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(quote(message))
        self.code = code if code in CODES else "unknown"


class _Error(Record):
    code: str
    message: str = Field("", repr=False)


class _End(Record):
    error: _Error | None = None


def encode_stream(messages: Sequence[Message]) -> bytes:
    encoded = (message.SerializeToString() for message in messages)
    return b"".join(b"\x00" + u32(len(data)) + data for data in encoded)


async def decode_stream(pieces: AsyncIterator[bytes], limit: int) -> AsyncGenerator[bytes]:
    """Each message of a response. No more than one of `limit` bytes is ever held."""
    buffer = bytearray()
    async for piece in pieces:
        buffer += piece
        while len(buffer) >= 5:
            flags, size = buffer[0], int.from_bytes(buffer[1:5])
            if flags not in (0, END_OF_STREAM):
                raise Malformed(f"a frame has the flags {flags:#04x}")
            if size > (most := MAX_ERROR_BYTES if flags else limit):
                raise Malformed(f"a frame has {size:,} bytes; the limit is {most:,}")
            if len(buffer) < 5 + size:
                break
            data = bytes(buffer[5 : 5 + size])
            del buffer[: 5 + size]
            if not flags:
                yield data
                continue
            if error := parse(data, _End).error:
                raise ConnectError(error.code, error.message)
            # Reading to the end of the body lets the connection be used again.
            rest = await anext(pieces, b"")
            if buffer or rest:
                raise Malformed("the stream goes on after its last frame")
            return
    raise ConnectError("unavailable", "the stream stopped before its last frame")


class Channel:
    """Calls to one origin, whose `pin` the client checks too. `stall` is the longest silence, in seconds."""

    def __init__(
        self,
        client: httpx.AsyncClient,
        origin: httpx.URL,
        headers: Mapping[str, str],
        pin: bytes | None = None,
    ) -> None:
        self._pin = pin
        self._client = client
        self._origin = origin
        self._headers = {"Connect-Protocol-Version": "1", **headers}

    async def get(self, path: str, limit: int, stall: float) -> bytes:
        """A plain route beside the service, which needs no API key."""
        async with self._client.stream("GET", self._origin.join(path), timeout=stall) as response:
            await _require_success(response)
            return await read_body(response, limit)

    async def unary(self, path: str, request: Message, limit: int, stall: float) -> bytes:
        headers = self._headers | {"Content-Type": "application/proto"}
        async with self._client.stream(
            "POST",
            self._origin.join(path),
            content=request.SerializeToString(),
            headers=headers,
            timeout=stall,
        ) as response:
            await _require_success(response)
            return await read_body(response, limit)

    async def stream(
        self, path: str, requests: Sequence[Message], limit: int, stall: float
    ) -> AsyncGenerator[bytes]:
        headers = self._headers | STREAMING
        async with self._client.stream(
            "POST", self._origin.join(path), content=encode_stream(requests), headers=headers, timeout=stall
        ) as response:
            await _require_success(response)
            async for message in decode_stream(body_pieces(response), limit):
                yield message

    @asynccontextmanager
    async def duplex(
        self, path: str, limit: int, stall: float
    ) -> AsyncIterator[tuple[Callable[[Message], None], AsyncIterator[bytes]]]:
        """A way to send, and the messages that come back. `stall` bounds only the connecting."""
        async with (
            http2.post(self._origin.join(path), self._duplex_tls, self._headers | STREAMING, stall) as call,
            aclosing(_successful_body(call)) as body,
            aclosing(decode_stream(body, limit)) as messages,
        ):
            yield lambda message: call.send(encode_stream([message])), messages

    @cached_property
    def _duplex_tls(self) -> ssl.SSLContext | None:
        """A context of its own, since it offers another protocol than the pool's."""
        if self._origin.scheme == "http":
            return None
        return pinned_tls(self._pin) if self._pin else httpx.create_ssl_context()


async def _successful_body(call: http2.Duplex) -> AsyncGenerator[bytes]:
    async with aclosing(call.pieces()) as pieces:
        first = await anext(pieces, b"")
        if call.status != 200:
            _raise_status(call.status, first)
        yield first
        async for piece in pieces:
            yield piece


async def _require_success(response: httpx.Response) -> None:
    if response.status_code != 200:
        _raise_status(response.status_code, await read_body(response, MAX_ERROR_BYTES))


def _raise_status(status: int, body: bytes) -> NoReturn:
    try:
        error = parse(body, _Error)
    except Malformed:
        is_busy = status in (429, 502, 503, 504)
        code = "unavailable" if is_busy else {401: "unauthenticated", 404: "unimplemented"}.get(status, "")
        raise ConnectError(code, f"HTTP status {status}: {body.decode(errors='replace')}") from None
    raise ConnectError(error.code, error.message)
