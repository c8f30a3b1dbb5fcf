"""Candidacy over NATS. Every session begins with a fresh login, and sessions follow each other for ever."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Any, Literal

import nats.errors
from google.protobuf.message import Message
from nats.aio.client import Client
from nats.aio.msg import Msg
from pydantic import Field
from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

from verifier.errors import BadInput, Unavailable
from verifier.network.builders.builder import Builder
from verifier.network.builders.candidacy import Announcement
from verifier.network.builders.directory import HEDGE_SECONDS, Builders
from verifier.network.chain.client import Chain
from verifier.network.chain.rest import parse
from verifier.network.convert import to_message
from verifier.network.envelope import CLOCK_SKEW_MS, STREAM, Envelope, Kind, seal, unix_ms
from verifier.network.errors import AllBuildersFailed
from verifier.network.hedge import hedge
from verifier.network.http import describe, public_tls
from verifier.network.identity import Identity
from verifier.network.inbox import Inbox
from verifier.network.login import NatsUser, bind_user
from verifier.network.proto import task_pb2
from verifier.protocol.messages import Handraise, ResultReceipt
from verifier.protocol.records import Record

WAIT_SECONDS = 3
MAX_BACKOFF_SECONDS = 3
MAX_QUEUED = 1024
SERVER = r"^(nats|tls)://[^/@\s]{1,255}$"

log = logging.getLogger(__name__)
# asyncio remarks on a harmless habit of nats-py whenever a TLS session ends.
logging.getLogger("asyncio").addFilter(lambda record: "eof_received" not in str(record.msg))


class Sentinel(Record):
    """What a Builder publishes for logging in. The JWT is public and grants nothing by itself."""

    schema_version: Literal[1]
    sentinel_jwt: str
    nats_servers: Annotated[tuple[Annotated[str, Field(pattern=SERVER)], ...], Field(max_length=16)] = ()
    nats_ca_pem: str = ""


class Bus:
    """`servers` and `ca_pem` take the place of those that the Builders publish."""

    def __init__(
        self,
        chain: Chain,
        builders: Builders,
        identity: Identity,
        *,
        servers: Sequence[str] = (),
        ca_pem: str = "",
        allow_plaintext: bool = False,
    ) -> None:
        if not all(server.startswith(("nats://", "tls://")) for server in servers):
            raise BadInput("a NATS server must be given as tls://host:port or nats://host:port")
        try:
            self._authority = _trusting(ca_pem)
        except (ssl.SSLError, TypeError):
            raise BadInput("the NATS authority is not a PEM certificate") from None
        self.problem: str | None = "not connected yet"  # why there is no session
        self._chain = chain
        self._builders = builders
        self._identity = identity
        self._servers = tuple(servers)
        self._allow_plaintext = allow_plaintext
        self._inbox = Inbox(chain, identity.chain_id)
        self._queue: asyncio.Queue[Announcement] = asyncio.Queue(MAX_QUEUED)
        self._client: Client | None = None
        self._sentinel: Sentinel | None = None  # the one that worked last
        self._failures = 0
        self._sealed: dict[bytes, Envelope] = {}  # by payload, until they expire

    @property
    def connected(self) -> bool:
        return bool(self._client and self._client.is_connected)

    async def run(self) -> None:
        while True:
            backoff = wait_random_exponential(multiplier=0.1, max=MAX_BACKOFF_SECONDS)
            await AsyncRetrying(retry=retry_if_exception_type(Unavailable), wait=backoff)(self._session)
            await asyncio.sleep(0.1)

    async def announcements(self) -> AsyncIterator[Announcement]:
        while True:
            yield await self._queue.get()

    async def raise_hand(self, handraise: Handraise) -> None:
        message = to_message(handraise, task_pb2.VerifierHandraiseV1)
        envelope = self._seal(Kind.HANDRAISE, handraise.task_id, message)
        async with self._publishing() as client:
            await client.publish(envelope.subject, envelope.encode())
            await client.flush()

    async def reveal(self, receipt: ResultReceipt) -> None:
        envelope = self._seal(
            Kind.VERIFY_RESULT, receipt.task_id, to_message(receipt, task_pb2.ResultReceiptV3)
        )
        async with self._publishing() as client:
            headers = {"Nats-Msg-Id": envelope.message_id}
            await client.jetstream().publish(
                envelope.subject, envelope.encode(), stream=STREAM, headers=headers
            )

    def _seal(self, kind: Kind, task_id: bytes, message: Message) -> Envelope:
        """A retry repeats the same bytes for as long as they are valid."""
        now, payload = unix_ms(), message.SerializeToString()
        self._sealed = {
            sent: envelope
            for sent, envelope in self._sealed.items()
            if now + CLOCK_SKEW_MS < envelope.expires_at_unix_ms
        }
        if payload not in self._sealed:
            self._sealed[payload] = seal(self._identity, kind, task_id, payload, now)
        return self._sealed[payload]

    @asynccontextmanager
    async def _publishing(self) -> AsyncIterator[Client]:
        if not self._client or not self.connected:
            raise Unavailable(f"the bus is down: {self.problem or 'the connection was lost'}")
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                yield self._client
        except (nats.errors.Error, OSError, ValueError) as error:
            raise Unavailable(f"the bus did not take the message: {describe(error)}") from None

    async def _session(self) -> None:
        """Returns when a session ends, as each does within the hour. Raises if none could begin."""
        client, closed = Client(), asyncio.Event()

        async def on_close() -> None:
            closed.set()

        async def on_error(error: Exception) -> None:
            log.log(logging.WARNING if self._client else logging.DEBUG, "bus: %s", describe(error))

        try:
            options = await self._login()
            async with asyncio.timeout(2 * WAIT_SECONDS):
                await client.connect(closed_cb=on_close, error_cb=on_error, **options)
                await client.subscribe(
                    f"{Kind.OPEN_VERIFY.prefix}.*",
                    cb=self._receive,
                    pending_msgs_limit=MAX_QUEUED,
                    pending_bytes_limit=16 << 20,
                )
                await client.flush()
            if client.last_error:  # a refused subscription leaves the connection open
                raise client.last_error
            self._client, self.problem = client, None
            log.info("bus: connected")
            await closed.wait()
            self.problem = "the session ended"
            log.info("bus: the session ended")
        except Exception as error:  # nats-py lets a server's odd greeting surface as almost any type
            self._failures += 1
            self._sentinel = None
            problem = _explain(client.last_error or error)
            if problem != self.problem:
                log.warning("bus: cannot connect: %s", problem)
            self.problem = problem
            raise Unavailable(problem) from None
        finally:
            self._client = None
            with suppress(Exception):  # as above, for a client that never finished connecting
                await asyncio.wait_for(client.close(), 1)

    async def _login(self) -> dict[str, Any]:
        sentinel = self._sentinel = self._sentinel or await self._fetch_sentinel()
        servers = self._servers or (sentinel.nats_servers if sentinel else ())
        if not servers:
            raise Unavailable("the Builders publish no NATS address; set one in the settings")
        server = servers[self._failures % len(servers)]
        # A Builder's word is not enough to trust an authority for a server that the operator named.
        published = sentinel.nats_ca_pem if sentinel and server in sentinel.nats_servers else ""
        authority = self._authority or _trusting(published)
        is_plaintext = self._allow_plaintext and server.startswith("nats://") and not authority
        options: dict[str, Any] = {
            "servers": [server],
            "tls": None if is_plaintext else authority or public_tls(),
            "allow_reconnect": False,
            "max_reconnect_attempts": 1,
            "reconnect_time_wait": 0,
            "connect_timeout": WAIT_SECONDS,
            "ping_interval": 5,
        }
        if sentinel:
            user = NatsUser()
            # Dated a little early, since a binding from the future is refused.
            options["token"] = bind_user(self._identity, user, unix_ms() - CLOCK_SKEW_MS).token()
            options |= {"user_jwt_cb": sentinel.sentinel_jwt.encode, "signature_cb": user.sign_nonce}
        return options

    async def _fetch_sentinel(self) -> Sentinel | None:
        async def fetch(builder: Builder) -> Sentinel:
            return parse(await builder.ingress.sentinel(), Sentinel)

        try:
            async with asyncio.timeout(WAIT_SECONDS if self._servers else None):
                operators = await self._chain.builder_set()
                # Each failure starts with another Builder, so that one bad sentinel cannot keep us out.
                start = self._failures % max(len(operators), 1)
                return await hedge(
                    operators[start:] + operators[:start],
                    lambda operator: self._builders.call(operator, fetch),
                    HEDGE_SECONDS,
                    AllBuildersFailed,
                )
        except (Unavailable, TimeoutError):
            if self._servers:
                return None
            raise

    async def _receive(self, message: Msg) -> None:
        try:
            announcement = await self._inbox.admit(message.subject, message.data)
        except Unavailable as error:
            log.warning("bus: dropped an announcement: %s", error)
            return
        if self._queue.full():
            self._queue.get_nowait()  # the oldest is the least likely to be still open
        self._queue.put_nowait(announcement)


def _trusting(pem: str) -> ssl.SSLContext | None:
    return ssl.create_default_context(cadata=pem) if pem else None


def _explain(error: Exception) -> str:
    if isinstance(error, Unavailable):
        return str(error)
    if isinstance(error, nats.errors.SecureConnWantedError):
        return "the NATS server offers no TLS, and the settings do not allow plaintext"
    hint = "; check the chain id, the service key and this host's clock"
    return describe(error) + (hint if "authorization violation" in str(error).lower() else "")
