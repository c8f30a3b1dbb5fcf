"""HTTP servers on loopback that share the caller's event loop, and can be made unreachable."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat
from starlette.types import ASGIApp
from uvicorn import Config
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.server import ServerState

from verifier.files import write_file
from verifier.protocol.framing import digest

HOST = "127.0.0.1"


@dataclass(frozen=True)
class Certificate:
    context: ssl.SSLContext  # for the server
    pem: str
    pin: bytes


def self_signed(path: Path, *, names_host: bool = False) -> Certificate:
    """By default it names no host, like a real Builder's, so only its pin can make it trusted."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=devnet")
    validity = now - timedelta(days=1), now + timedelta(days=365)
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), *validity)
    if names_host:
        unsigned = unsigned.add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))]), False
        )
    certificate = unsigned.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
    write_file(path, certificate + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(path)
    pin = digest(key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
    return Certificate(context, certificate.decode(), pin)


def _is_not_a_cancellation(record: logging.LogRecord) -> bool:
    return not (record.exc_info and record.exc_info[0] is asyncio.CancelledError)


@asynccontextmanager
async def serve(
    app: ASGIApp,
    is_down: Callable[[], bool],
    tls: ssl.SSLContext | None = None,
    port: int = 0,
    http2: Callable[[], asyncio.Protocol] | None = None,
) -> AsyncIterator[str]:
    """Yields the URL. While down, it resets every connection that sends to it, and keeps its port.

    `http2` takes the connections that choose that protocol in their TLS handshake.
    """

    class Connection(H11Protocol):
        def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
            session = transport.get_extra_info("ssl_object")
            if http2 and session and session.selected_alpn_protocol() == "h2":
                transport.set_protocol(other := http2())
                other.connection_made(transport)
            else:
                super().connection_made(transport)

        def data_received(self, data: bytes) -> None:
            if is_down():
                self.transport.abort()
            else:
                super().data_received(data)

    if tls and http2:
        tls.set_alpn_protocols(["h2", "http/1.1"])
    # uvicorn's own Server would take over the process's signals and logging.
    config = Config(app, log_config=None, access_log=False, proxy_headers=False, ws="none", interface="asgi3")
    config.timeout_keep_alive = 120  # beyond any client's, so that no request meets a closing connection
    # A client that is killed or hangs up is routine here, and both libraries would remark on each one.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    logging.getLogger("uvicorn.error").addFilter(_is_not_a_cancellation)
    state = ServerState()
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(config, state, {}), HOST, port, ssl=tls
    )
    try:
        yield f"{'https' if tls else 'http'}://{HOST}:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
        for connection in list(state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # handlers learn of the disconnect
        if state.tasks:
            await asyncio.wait(state.tasks, timeout=1)
        for request in state.tasks:
            request.cancel()
