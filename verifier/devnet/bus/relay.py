"""The Builders on the bus: they announce Tasks, propose handraises, and relay reveals."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path

import nats
from connectrpc.errors import ConnectError
from google.protobuf.message import Message
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import Error as NatsError

from verifier.devnet.builder.ingress import Builder
from verifier.devnet.bus.gate import Gate
from verifier.devnet.bus.server import ASSIGNMENTS, NatsServer
from verifier.devnet.chain import duties
from verifier.devnet.chain.machine import Chain, Event
from verifier.devnet.chain.rules import Refused, demand
from verifier.devnet.chain.state import Round
from verifier.devnet.ledger import Ledger
from verifier.devnet.serving import HOST, self_signed
from verifier.network.convert import decode, from_message, to_message
from verifier.network.envelope import STREAM, Envelope, Kind, OpenVerify, seal, unix_ms, unseal
from verifier.network.errors import Malformed
from verifier.network.proto import bus_pb2, task_pb2
from verifier.protocol.messages import Handraise, ResultReceipt

_STREAM_MESSAGES = 10_000
_REMEMBERED_ENVELOPES = 4096


class Bus:
    """The Builders share one connection, but each signs for itself and has its own faults."""

    def __init__(self, folder: Path, chain: Chain, ledger: Ledger, builders: list[Builder]) -> None:
        self.url = ""  # the gate's, which stays the same across restarts
        self.server = NatsServer(folder / "nats")
        self.gate = Gate(chain.hub, self.server, self_signed(folder / "bus.pem", names_host=True))
        self.accepted = 0  # envelopes from nodes
        self.refusals: deque[str] = deque(maxlen=100)  # why envelopes were dropped
        self._chain, self._ledger, self._builders = chain, ledger, builders
        self._client: Client | None = None
        self._outbox: asyncio.Queue[Envelope] = asyncio.Queue()
        self._seen: dict[str | bytes, None] = {}  # message ids and nonces, the oldest first
        self._restarting = asyncio.Lock()
        chain.watchers.append(self._announce)

    @property
    def sentinel(self) -> dict[str, object]:
        return {
            "schema_version": 1,
            "auth_account_public_key": self.gate.account_key,
            "sentinel_jwt": self.gate.sentinel_jwt,
            "nats_servers": [self.url],
            "nats_ca_pem": self.gate.certificate.pem,
        }

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            listener = await asyncio.start_server(self.gate.session, HOST, 0)
            stack.push_async_callback(self.gate.close)
            stack.callback(listener.close)
            self.url = f"tls://{HOST}:{listener.sockets[0].getsockname()[1]}"
            self.server.erase_stream()  # one left by a devnet that was killed
            stack.callback(self.server.erase_stream)
            stack.push_async_callback(self._stop)
            await self._start()
            stack.callback(asyncio.create_task(self._publish()).cancel)
            yield

    async def restart(self, down_seconds: float = 0) -> None:
        """Kill the server and start it again. Announcements made meanwhile are lost."""
        async with self._restarting:
            await self._stop()
            await asyncio.sleep(down_seconds)
            await self._start()

    async def _start(self) -> None:
        await self.server.start()
        client = self._client = await nats.connect(
            f"nats://{HOST}:{self.server.port}",
            user="builder",
            password=self.server.passwords["builder"],
            connect_timeout=30,
        )
        stream, results = client.jetstream(timeout=30), f"{Kind.VERIFY_RESULT.prefix}.*"
        await stream.add_stream(
            name=STREAM, subjects=[f"{ASSIGNMENTS}.*", results], max_msgs=_STREAM_MESSAGES
        )
        await client.subscribe(f"{Kind.HANDRAISE.prefix}.*", cb=partial(self._receive, Kind.HANDRAISE))
        await stream.subscribe(
            results, stream=STREAM, durable="builders", cb=partial(self._receive, Kind.VERIFY_RESULT)
        )
        await client.flush()

    async def _stop(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()
        await self.server.stop()

    def _awake(self) -> list[Builder]:
        return [builder for builder in self._builders if not builder.faults.down]

    def _announce(self, event: Event, round_: Round) -> None:
        """At once, which is before the window is drawn. Every Builder announces."""
        if event != Event.OPENED:
            return
        facts = round_.facts
        about = facts.model_dump(include=set(OpenVerify.model_fields))
        call = OpenVerify(**about, worker_operator_address=facts.worker_address)
        payload = to_message(call, bus_pb2.OpenVerifyV1).SerializeToString()
        for builder in self._awake():
            self._outbox.put_nowait(
                seal(builder.identity, Kind.OPEN_VERIFY, facts.task_id, payload, unix_ms())
            )

    async def _publish(self) -> None:
        while envelope := await self._outbox.get():
            with suppress(NatsError):
                if self._client:
                    await self._client.publish(envelope.subject, envelope.encode())

    async def _receive(self, kind: Kind, message: Msg) -> None:
        try:
            if kind == Kind.HANDRAISE:
                self._propose(message)
            else:
                self._relay(message)
            self.accepted += 1
        except (Refused, Malformed) as error:
            self.refusals.append(str(error))

    def _propose(self, message: Msg) -> None:
        hand = from_message(_payload(message, task_pb2.VerifierHandraiseV1), Handraise)
        self._check(message, Kind.HANDRAISE, hand.task_id, hand.member.operator_address)
        for builder in self._awake():
            self._chain.send(partial(duties.accept_handraise, self._chain, hand, builder.address))

    def _relay(self, message: Msg) -> None:
        reveal = from_message(_payload(message, task_pb2.ResultReceiptV3), ResultReceipt)
        self._ledger.saw(reveal, "bus")
        self._check(message, Kind.VERIFY_RESULT, reveal.task_id, reveal.verifier_operator_address)
        for builder in self._awake():
            with suppress(ConnectError):  # the bus carries no answer
                builder.relay(reveal)

    def _check(self, message: Msg, kind: Kind, task_id: bytes, operator: str) -> None:
        envelope = unseal(message.data, message.subject, kind, self._chain.params.chain_id, unix_ms())
        demand(envelope.encode() == message.data, "the envelope is not in canonical form")
        is_own = (message.subject, envelope.sender_operator_address) == (kind.subject(task_id), operator)
        demand(is_own, "the payload is for another Task or operator than its envelope")
        self._chain.hub.node(operator).demand_signed(envelope, envelope.service_authorization_nonce)
        demand(
            self._seen.keys().isdisjoint({envelope.message_id, envelope.nonce}), "the envelope is a replay"
        )
        self._seen |= dict.fromkeys((envelope.message_id, envelope.nonce))
        while len(self._seen) > 2 * _REMEMBERED_ENVELOPES:
            del self._seen[next(iter(self._seen))]


def _payload(message: Msg, kind: type[Message]) -> Message:
    """Read before the envelope is checked, so that the ledger sees even what is dropped."""
    data = decode(message.data, bus_pb2.BusEnvelopeV1).payload
    payload = decode(data, kind)
    payload.DiscardUnknownFields()
    demand(payload.SerializeToString() == data, "the payload is not in canonical form")
    return payload
