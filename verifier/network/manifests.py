"""Downloading a model manifest. Whoever registers a Profile chooses the URI, so it is not trusted."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from ipaddress import IPv6Address, IPv6Network, ip_address

import httpx

from verifier.errors import BadInput, Unavailable
from verifier.files import cache_dir, read_bounded, write_file
from verifier.models.manifest import MAX_MANIFEST_BYTES, manifest_hash
from verifier.network.errors import Malformed, quote
from verifier.network.http import describe, new_client, read_body

MAX_REDIRECTS, MAX_ADDRESSES = 3, 4
CONNECT_SECONDS, TOTAL_SECONDS = 5, 30
GLOBAL_UNICAST = IPv6Network("2000::/3")

Resolver = Callable[[str, int], Awaitable[Sequence[str]]]


async def _resolve(host: str, port: int) -> Sequence[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    return [str(address[0]) for *_, address in found]


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        # The mapped, NAT64, 6to4 and Teredo forms can all stand for a private IPv4 address.
        return address in GLOBAL_UNICAST and address.is_global and not (address.sixtofour or address.teredo)
    return address.is_global and not address.is_multicast and text != "168.63.129.16"  # Azure's host agent


async def fetch_manifest(
    wanted_hash: bytes,
    uris: Sequence[str],
    *,
    ipfs_gateway: str | None = None,
    resolve: Resolver = _resolve,
    transport: httpx.AsyncBaseTransport | None = None,
) -> bytes:
    """From the cache, or the first of `uris` that serves bytes with this hash."""
    cached = cache_dir() / "manifests" / f"{wanted_hash.hex()}.json"
    with suppress(BadInput):
        if manifest_hash(data := read_bounded(cached, MAX_MANIFEST_BYTES)) == wanted_hash:
            return data
    causes = []
    for uri in filter(None, uris):
        try:
            async with asyncio.timeout(TOTAL_SECONDS):
                data = await _download(_locate(uri, ipfs_gateway), resolve, transport)
            if manifest_hash(data) != wanted_hash:
                raise Malformed("its bytes do not hash to the Profile's manifest_hash")
        except (Unavailable, httpx.HTTPError, httpx.InvalidURL, OSError, ValueError, OverflowError) as error:
            causes.append(f"{quote(uri)}: {describe(error)}")
            continue
        with suppress(OSError):
            write_file(cached, data)
        return data
    reasons = "; ".join(causes) or "the Profile names no source"
    raise Unavailable(f"cannot download the manifest ({reasons}); give it as a local file")


def _locate(uri: str, ipfs_gateway: str | None) -> httpx.URL:
    if not uri.startswith("ipfs://"):
        return httpx.URL(uri)
    if not ipfs_gateway:
        raise Unavailable("no IPFS gateway is set")
    return httpx.URL(f"{ipfs_gateway.rstrip('/')}/ipfs/{uri.removeprefix('ipfs://')}")


async def _download(url: httpx.URL, resolve: Resolver, transport: httpx.AsyncBaseTransport | None) -> bytes:
    for _ in range(MAX_REDIRECTS + 1):
        if url.scheme != "https" or not url.raw_host or url.userinfo or not 0 <= (url.port or 0) <= 65535:
            raise Unavailable("only https:// addresses without a password are followed")
        addresses = await resolve(url.raw_host.decode(), url.port or 443)
        if not addresses or not all(map(is_public, addresses)):
            raise Unavailable(f"{url.raw_host.decode()} is not a public host")
        # A client for each hop: a pooled connection to this address may have been verified for another name.
        async with new_client(transport=transport) as client:
            response = await _get(client, url, addresses[:MAX_ADDRESSES])
            try:
                if response.status_code == 200:
                    return await read_body(response, MAX_MANIFEST_BYTES)
            finally:
                await response.aclose()
        if not response.has_redirect_location:
            raise Unavailable(f"HTTP status {response.status_code}")
        url = url.join(response.headers["location"])
    raise Unavailable(f"more than {MAX_REDIRECTS} redirects")


async def _get(client: httpx.AsyncClient, url: httpx.URL, addresses: Sequence[str]) -> httpx.Response:
    """Connects to the very address that was checked, while TLS is verified for the host name."""
    request = client.build_request(
        "GET",
        url.copy_with(host=addresses[0]),
        headers={"Host": url.netloc.decode()},
        extensions={"sni_hostname": url.raw_host.decode()},
        timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
    )
    try:
        return await client.send(request, stream=True)
    except (httpx.ConnectError, httpx.ConnectTimeout):
        if len(addresses) == 1:
            raise
    return await _get(client, url, addresses[1:])
