"""What every HTTP client here shares: no proxy, redirect or compression, bounded bodies, pinned TLS."""

import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import cache
from http.cookiejar import CookieJar, DefaultCookiePolicy
from pathlib import Path

import aiohttp
import httpx
from httpx_aiohttp import AiohttpTransport

from verifier.errors import BadInput
from verifier.files import read_bounded
from verifier.network.errors import Malformed, quote
from verifier.protocol.framing import digest

MAX_CA_BYTES = 1 << 20
HEADERS = {"Accept-Encoding": "identity", "User-Agent": "trueopen-verifier"}


class PinMismatch(ssl.SSLError):
    """An SSLError, so that the layers above close the socket as after any failed handshake."""


@cache
def public_tls() -> ssl.SSLContext:
    """Ordinary checks against the usual authorities, or those that SSL_CERT_FILE names."""
    return httpx.create_ssl_context()


def chain_tls(ca_file: Path | None) -> ssl.SSLContext:
    """The usual authorities, and those of the file beside them."""
    if ca_file is None:
        return public_tls()
    text = read_bounded(ca_file, MAX_CA_BYTES).decode("ascii", "ignore")  # bundles have names in comments
    context = httpx.create_ssl_context()
    try:
        context.load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise BadInput(f"{ca_file} holds no certificate in PEM form") from None
    return context


def key_pin(certificate: bytes) -> bytes:
    """SHA-256 of a DER certificate's SubjectPublicKeyInfo."""
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

    key = x509.load_der_x509_certificate(certificate).public_key()
    return digest(key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))


def pinned_tls(pin: bytes) -> ssl.SSLContext:
    """For asyncio only. The pin replaces the authority and host-name checks, inside the handshake."""

    class Pinned(ssl.SSLObject):
        def do_handshake(self) -> None:
            super().do_handshake()
            try:
                found = key_pin(self.getpeercert(binary_form=True) or b"")
            except Exception as error:  # cryptography has several types for a certificate it cannot read
                raise PinMismatch(0, "its TLS certificate cannot be read") from error
            if found != pin:
                raise PinMismatch(0, f"its TLS key hashes to {found.hex()}, not to the pin {pin.hex()}")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    context.sslobject_class = Pinned
    return context


@contextmanager
def _as_httpx_errors() -> Iterator[None]:
    """The transport passes on its parser's errors as they are, and no peer's bytes may escape failover."""
    try:
        yield
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, UnicodeError) as error:
        raise httpx.RemoteProtocolError(f"the response is not valid HTTP ({type(error).__name__})") from None


class _Transport(AiohttpTransport):
    """httpx's own transport scans its whole pool at each request, which is too slow for a busy node."""

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        with _as_httpx_errors():
            return await super().handle_async_request(request)


def new_transport(tls: ssl.SSLContext | None = None) -> httpx.AsyncBaseTransport:
    """No cap on connections, lest one slow peer starve the others."""
    return _Transport(
        verify=tls or public_tls(), limits=httpx.Limits(max_connections=None, keepalive_expiry=30)
    )


def new_client(
    tls: ssl.SSLContext | None = None, transport: httpx.AsyncBaseTransport | None = None
) -> httpx.AsyncClient:
    """Callers set their own time limits."""
    return httpx.AsyncClient(
        transport=transport or new_transport(tls),
        trust_env=False,
        follow_redirects=False,
        timeout=None,
        headers=HEADERS,
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),
    )


async def body_pieces(response: httpx.Response) -> AsyncIterator[bytes]:
    if response.headers.get("content-encoding", "identity").lower() != "identity":
        raise Malformed("the response is compressed, which we did not offer")
    with _as_httpx_errors():
        async for piece in response.aiter_bytes():
            yield piece


async def read_body(response: httpx.Response, limit: int) -> bytes:
    body = bytearray()
    stated = response.headers.get("content-length", "")
    if not (stated.isdecimal() and int(stated) > limit):
        async for piece in body_pieces(response):
            body += piece
            if len(body) > limit:
                break
        else:
            return bytes(body)
    raise Malformed(f"the response is longer than {limit:,} bytes")


def tls_failure(error: BaseException | None) -> ssl.SSLError | None:
    """The refused handshake behind one of httpx's errors. A connection that merely broke is not one."""
    broken = ssl.SSLEOFError, ssl.SSLSyscallError, ssl.SSLWantReadError, ssl.SSLZeroReturnError
    while error:
        if isinstance(error, ssl.SSLError) and not isinstance(error, aiohttp.ClientError):
            return None if isinstance(error, broken) else error
        error = error.__cause__ or error.__context__
    return None


def describe(error: BaseException, hide: Callable[[str], str] = str) -> str:
    """Many connection errors have no text but their type."""
    if isinstance(error, TimeoutError | httpx.TimeoutException):
        return "no answer in time"
    return quote(hide(str(error))) or type(error).__name__
