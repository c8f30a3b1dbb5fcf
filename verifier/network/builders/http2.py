"""One HTTP/2 request whose body and response flow at the same time. h2 holds the protocol's state."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager

import httpx
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from verifier.network.errors import Malformed, quote

STREAM_ID = 1  # the only one on its connection
READ_BYTES = 16 << 10
MAX_UNSENT_BYTES = 4 << 20


class Duplex:
    """Sending never waits. Failures are raised where the response is read, as OSError or Malformed."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, headers: Mapping[str, str]
    ) -> None:
        self.status = 0  # known before the first piece of the body
        self._reader, self._writer = reader, writer
        self._unsent = bytearray()  # waiting for flow-control credit
        self._h2 = H2Connection(H2Configuration(client_side=True))
        self._h2.initiate_connection()
        self._h2.update_settings({SettingCodes.ENABLE_PUSH: 0})
        self._h2.send_headers(STREAM_ID, [(name.lower(), value) for name, value in headers.items()])

    def send(self, data: bytes) -> None:
        self._unsent += data
        self._flush()

    async def pieces(self) -> AsyncGenerator[bytes]:
        """The response's body. Credit goes back as each piece is taken."""
        while data := await self._reader.read(READ_BYTES):
            for event in self._receive(data):
                match event:
                    case events.ResponseReceived(headers=headers):
                        status = dict(headers).get(b":status", b"")
                        self.status = int(status) if len(status) == 3 and status.isdigit() else 0
                    case events.DataReceived(data=piece, flow_controlled_length=length):
                        self._h2.acknowledge_received_data(length, STREAM_ID)
                        if piece:
                            yield piece
                    case events.StreamEnded():
                        return
                    case events.StreamReset(error_code=code) | events.ConnectionTerminated(error_code=code):
                        raise ConnectionResetError(
                            f"it closed the stream with the HTTP/2 code {int(code or 0)}"
                        )
            self._flush()
            if len(self._unsent) + self._writer.transport.get_write_buffer_size() > MAX_UNSENT_BYTES:
                raise ConnectionError("it has stopped reading")
            await asyncio.sleep(0)  # a read from a full buffer lets nothing else run
        raise ConnectionResetError("it closed the connection")

    def _receive(self, data: bytes) -> list[events.Event]:
        try:
            return self._h2.receive_data(data)
        except (H2Error, ValueError) as error:
            raise Malformed(f"the response is not valid HTTP/2: {quote(error)}") from None

    def _flush(self) -> None:
        h2 = self._h2
        try:
            while (
                size := min(
                    len(self._unsent), h2.local_flow_control_window(STREAM_ID), h2.max_outbound_frame_size
                )
            ) > 0:
                h2.send_data(STREAM_ID, bytes(self._unsent[:size]))
                del self._unsent[:size]
        except H2Error:  # the stream has ended, and the reader is about to say why
            self._unsent.clear()
        if (data := h2.data_to_send()) and not self._writer.is_closing():
            self._writer.write(data)


@asynccontextmanager
async def post(
    url: httpx.URL, tls: ssl.SSLContext | None, headers: Mapping[str, str], stall: float
) -> AsyncIterator[Duplex]:
    """`tls` is changed to offer HTTP/2 alone. Without it, the server must know HTTP/2 in plaintext."""
    if tls:
        tls.set_alpn_protocols(["h2"])
    async with asyncio.timeout(stall):
        reader, writer = await asyncio.open_connection(
            url.raw_host.decode(), url.port or (443 if tls else 80), ssl=tls, happy_eyeballs_delay=0.25
        )
    try:
        if tls and writer.get_extra_info("ssl_object").selected_alpn_protocol() != "h2":
            raise Malformed("it does not offer HTTP/2, which the stream needs")
        target = {
            ":method": "POST",
            ":scheme": url.scheme,
            ":authority": url.netloc.decode(),
            ":path": url.path,
        }
        yield Duplex(reader, writer, {**target, **headers})
    finally:
        writer.transport.abort()
