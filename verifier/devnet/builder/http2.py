"""HTTP/2 for a Builder. Granian speaks it, in Rust, so nothing is shared with the node's h2."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from granian.constants import HTTPModes, Interfaces
from granian.server.embed.asyncio import Server
from starlette.types import ASGIApp

from verifier.devnet.faults import BuilderFaults
from verifier.network.hedge import cancel


@asynccontextmanager
async def serve_http2(
    app: ASGIApp, faults: Callable[[], BuilderFaults]
) -> AsyncIterator[Callable[[], asyncio.Protocol]]:
    """Yields what takes a connection once TLS has chosen HTTP/2, and passes its bytes on to Granian."""
    relays: set[asyncio.Task[None]] = set()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        relays.add(relay := asyncio.create_task(_relay(reader, writer, path, faults)))
        relay.add_done_callback(relays.discard)

    with TemporaryDirectory(prefix="builder-") as folder:  # a socket's path must be short
        path = Path(folder, "http2")
        server = Server(
            app,
            uds=path,
            interface=Interfaces.ASGINL,
            http=HTTPModes.http2,
            websockets=False,
            log_enabled=False,
            log_dictconfig={"incremental": True, "handlers": {}, "loggers": {}},  # or it closes our handlers
        )
        logging.getLogger("_granian").setLevel(logging.CRITICAL)
        serving = asyncio.create_task(server.serve())
        await asyncio.sleep(0)  # it binds the socket
        try:
            yield lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), accept)
        finally:
            await cancel(*relays)
            server.stop()  # type: ignore[no-untyped-call]
            await asyncio.shield(serving)


async def _relay(
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
    path: Path,
    faults: Callable[[], BuilderFaults],
) -> None:
    is_lost = False  # a connection that has lost bytes stays silent, as behind a router that forgot it

    async def copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        nonlocal is_lost
        with suppress(OSError):
            while (data := await source.read(64 << 10)) and not faults().down:
                is_lost |= faults().silent_stream
                if not is_lost:
                    target.write(data)
                    await target.drain()
        if is_lost and source is not reader:
            await asyncio.Future()  # nor does the client learn that the Builder has given up

    copies: list[asyncio.Task[None]] = []
    inner_writer = None
    try:
        with suppress(OSError):
            inner_reader, inner_writer = await asyncio.open_unix_connection(path)
            copies += map(asyncio.create_task, (copy(reader, inner_writer), copy(inner_reader, writer)))
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for end in filter(None, (writer, inner_writer)):
            end.transport.abort()
        await cancel(*copies)
