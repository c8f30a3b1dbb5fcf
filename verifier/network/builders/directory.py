"""From a Builder's operator address to a client that trusts only its key, and failover among Builders."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

import httpx

from verifier.errors import BadInput, InvalidEvidence, Unavailable, VerifierError
from verifier.network.builders.builder import Builder
from verifier.network.builders.connect import Channel
from verifier.network.builders.ingress import Ingress, Timeouts
from verifier.network.chain.client import Chain
from verifier.network.chain.views import Endpoint
from verifier.network.errors import Advice, AllBuildersFailed, BuilderError, quote
from verifier.network.hedge import hedge, together
from verifier.network.http import new_client, pinned_tls
from verifier.network.identity import Identity

SCHEMES = {"https": "https", "grpcs": "https", "http": "http", "grpc": "http"}
DESCRIPTOR_SECONDS = 300
HEDGE_SECONDS = 0.25
DEMOTION_SECONDS = 60
MOVED = ("pin", "tls", "connection", "timeout")  # failures that a newer descriptor may explain

T = TypeVar("T")
Operation = Callable[[Builder], Awaitable[T]]


@dataclass
class _Known:
    endpoint: Endpoint
    builder: Builder
    fresh_until: float = 0


class Builders:
    """`api_keys` is by operator, so that no Builder sees another's. `on_error` hears of every failure."""

    def __init__(
        self,
        chain: Chain,
        identity: Identity,
        *,
        allow_plaintext: bool = False,
        api_keys: Mapping[str, str] | None = None,
        timeouts: Timeouts | None = None,
        on_error: Callable[[str, VerifierError], None] = lambda builder, error: None,
    ) -> None:
        self._chain = chain
        self._identity = identity
        self._rotation = asyncio.Event()
        self._allow_plaintext = allow_plaintext
        self._api_keys = {operator: key.strip() for operator, key in (api_keys or {}).items()}
        if not all(key.isascii() and key.isprintable() for key in self._api_keys.values()):
            raise BadInput("a Builder's API key must be one line of ASCII text")
        self._timeouts = timeouts or Timeouts()
        self._on_error = on_error
        self._known: dict[str, _Known] = {}
        self._last_until: dict[str, float] = {}
        self._pools: dict[bytes | None, httpx.AsyncClient] = {}  # by pin

    @property
    def identity(self) -> Identity:
        """Set it when our key is rotated. Every later request is signed with the new one."""
        return self._identity

    @identity.setter
    def identity(self, identity: Identity) -> None:
        self._identity = identity
        self._rotation.set()
        self._rotation = asyncio.Event()

    async def rotated(self, nonce: int) -> None:
        """Wait until our key is another than the one with this nonce."""
        while self._identity.nonce == nonce:
            await self._rotation.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        for pool in list(self._pools.values()):
            await pool.aclose()

    async def first(
        self,
        operators: Sequence[str],
        operation: Operation[T],
        *,
        prefer: str | None = None,
        delay: float = HEDGE_SECONDS,
    ) -> T:
        """The first result of an operation that fetches and checks. Raises AllBuildersFailed."""

        async def attempt(operator: str) -> tuple[str, T]:
            return operator, await self.call(operator, operation)

        now = time.monotonic()
        order = sorted(operators, key=lambda name: (now < self._last_until.get(name, 0), name != prefer))
        winner, result = await hedge(order, attempt, delay, AllBuildersFailed)
        # Those that it overtook go last for a while, so that an outage is not paid for on every call.
        self._last_until |= dict.fromkeys(order[: order.index(winner)], now + DEMOTION_SECONDS)
        self._last_until.pop(winner, None)
        return result

    async def each(self, operators: Sequence[str], operation: Operation[T]) -> dict[str, T | VerifierError]:
        """The operation on all Builders at once: each one's result or failure."""

        async def outcome(operator: str) -> T | VerifierError:
            try:
                return await self.call(operator, operation)
            except (Unavailable, InvalidEvidence) as error:
                return error

        return dict(zip(operators, await together(*map(outcome, operators)), strict=True))

    async def call(self, operator: str, operation: Operation[T]) -> T:
        try:
            builder = await self.builder(operator)
            try:
                return await operation(builder)
            except BuilderError as error:
                if error.code not in MOVED:
                    raise
                if (current := await self.builder(operator, afresh=True)) is builder:
                    raise
            return await operation(current)
        except (Unavailable, InvalidEvidence) as error:
            self._on_error(operator, error)
            raise

    async def builder(self, operator: str, *, afresh: bool = False) -> Builder:
        """While the chain cannot be read or shows none, the last descriptor seen stays in use."""
        known = self._known.get(operator)
        if known and not afresh and time.monotonic() < known.fresh_until:
            return known.builder
        try:
            async with asyncio.timeout(1 if known else None):
                endpoints = await self._chain.builder_endpoints(operator)
        except (Unavailable, TimeoutError):
            if not known:
                raise
            endpoints = ()
        listed = (item for item in endpoints if item.endpoint_kind == "NEXUS_GRPC")
        if not (endpoint := next(listed, known and known.endpoint)):
            raise _unusable(operator, "it lists no ingress endpoint")
        known = self._known.get(operator)
        if not known or known.endpoint != endpoint:
            known = self._known[operator] = _Known(endpoint, self._connect(operator, endpoint))
        known.fresh_until = time.monotonic() + DESCRIPTOR_SECONDS
        return known.builder

    def _connect(self, operator: str, endpoint: Endpoint) -> Builder:
        try:
            stated = httpx.URL(endpoint.uri)
            origin = httpx.URL(scheme=SCHEMES[stated.scheme], host=stated.host, port=stated.port)
        except (httpx.InvalidURL, KeyError, UnicodeError):
            origin = httpx.URL()
        if not origin.raw_host or not 0 <= (origin.port or 0) <= 65535:
            raise _unusable(operator, f"its endpoint {quote(endpoint.uri)} is not an HTTP or gRPC address")
        pin = endpoint.tls_pubkey_hash
        if origin.scheme == "http" and not self._allow_plaintext:
            raise _unusable(operator, "its endpoint is plaintext, which the settings do not allow")
        if pin not in self._pools:
            self._pools[pin] = new_client(pinned_tls(pin) if pin else None)
        headers = {"X-API-Key": self._api_keys[operator]} if operator in self._api_keys else {}
        channel = Channel(self._pools[pin], origin, headers, pin)
        ingress = Ingress(operator, channel, lambda: self._identity, self._chain.height, self._timeouts)
        return Builder(ingress, self._chain)


def _unusable(operator: str, reason: str) -> BuilderError:
    return BuilderError(operator, "descriptor", reason, Advice.NEXT_BUILDER)
