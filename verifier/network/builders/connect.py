"""The Connect protocol's client side, with binary protobuf over HTTP/1.1."""

from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence

import httpx
from google.protobuf.message import Message
from pydantic import Field

from verifier.errors import Unavailable
from verifier.network.chain.rest import parse
from verifier.network.errors import Malformed, quote
from verifier.network.http import body_pieces, read_body
from verifier.protocol.framing import u32
from verifier.protocol.records import Record

END_OF_STREAM = 0x02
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
    """Calls to one origin. `stall` is the longest silence allowed, in seconds."""

    def __init__(self, client: httpx.AsyncClient, origin: httpx.URL, headers: Mapping[str, str]) -> None:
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
        headers = self._headers | {"Content-Type": "application/connect+proto"}
        async with self._client.stream(
            "POST", self._origin.join(path), content=encode_stream(requests), headers=headers, timeout=stall
        ) as response:
            await _require_success(response)
            async for message in decode_stream(body_pieces(response), limit):
                yield message


async def _require_success(response: httpx.Response) -> None:
    status = response.status_code
    if status == 200:
        return
    body = await read_body(response, MAX_ERROR_BYTES)
    try:
        error = parse(body, _Error)
    except Malformed:
        is_busy = status in (429, 502, 503, 504)
        code = "unavailable" if is_busy else {401: "unauthenticated", 404: "unimplemented"}.get(status, "")
        raise ConnectError(code, f"HTTP status {status}: {body.decode(errors='replace')}") from None
    raise ConnectError(error.code, error.message)
