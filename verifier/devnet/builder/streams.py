"""A Builder's dispatch streams: who may bind one, what is sent on it, and what comes of a handraise."""

import asyncio
import secrets
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from connectrpc.code import Code
from connectrpc.errors import ConnectError
from google.protobuf.message import Message

from verifier.devnet.builder.access import Access
from verifier.devnet.builder.sessions import Frame, Session
from verifier.devnet.chain import duties
from verifier.devnet.chain.keys import Participant
from verifier.devnet.chain.machine import Event
from verifier.devnet.chain.rules import Refused, demand
from verifier.devnet.chain.state import Round
from verifier.network.convert import from_message, to_message
from verifier.network.errors import Malformed
from verifier.network.hedge import cancel
from verifier.network.proto import dispatch_pb2 as wire
from verifier.protocol.dispatch import (
    AssignmentNotice,
    OpenVerify,
    ResultNotice,
    SelectedVerifier,
    Signer,
    StreamBinding,
)
from verifier.protocol.messages import Handraise, commit_key

BIND_SECONDS = 10
MAX_STORED = 1024  # unacknowledged messages for one operator
FLOOD_BACKLOG = 200


@dataclass(eq=False)
class _Notice:
    """Signed once, and never again, even after the Builder's key is rotated."""

    message: dict[str, Message]  # a frame's field
    acknowledged_by: set[str] = field(default_factory=set)


class Streams:
    def __init__(self, builder: Access) -> None:
        self.sessions: dict[str, Session] = {}  # by operator
        self.probe_seconds = 5.0  # read when a stream is bound
        self.counts: Counter[str] = Counter()  # bindings, and frames that were taken, by kind
        self.refusals: deque[str] = deque(maxlen=100)  # why frames were acknowledged and dropped
        self._builder, self._chain = builder, builder.chain
        self._in_force: dict[bytes, _Notice] = {}  # by Task id
        self._stored: defaultdict[str, dict[_Notice, int]] = defaultdict(dict)  # to its latest cursor
        self._used_nonces: set[bytes] = set()
        self._chain.watchers.append(self._follow)
        self._chain.hub.key_watchers.append(self._drop_retired)

    def cut(self) -> None:
        """End every stream, as a Builder does when it shuts down."""
        for session in self.sessions.values():
            session.end(ConnectError(Code.UNAVAILABLE, "dispatch stream hub stopped"))

    def announcement(self, round_: Round) -> OpenVerify:
        facts = round_.facts
        about = facts.model_dump(include=set(OpenVerify.model_fields))
        call = OpenVerify(**about, worker_operator_address=facts.worker_address, binding=self._signer)
        return call.signed_with(self._builder.identity.key)

    async def serve(
        self, requests: AsyncIterator[wire.DispatchStreamRequest]
    ) -> AsyncIterator[wire.DispatchStreamResponse]:
        if self._builder.faults.no_stream:
            raise ConnectError(Code.UNIMPLEMENTED, "dispatch stream is not served by this Builder")
        session = await self._bind(requests)
        work = self._read(session, requests), session.keep_probing(self.probe_seconds), self._flood(session)
        tasks = [asyncio.create_task(job) for job in work]
        try:
            async for response in session.responses():
                yield response
        finally:
            if self.sessions.get(session.operator) is session:
                del self.sessions[session.operator]
            await cancel(*tasks)

    async def _bind(self, requests: AsyncIterator[wire.DispatchStreamRequest]) -> Session:
        try:
            async with asyncio.timeout(BIND_SECONDS):
                first = (await anext(requests, wire.DispatchStreamRequest())).frame
            binding = from_message(first.binding, StreamBinding)
            operator, nonce = binding.cortex_operator, binding.stream_nonce
            demand(not first.cursor and first.stream_nonce == nonce, "the frame is not the binding's")
            is_ours = binding.chain_id, binding.builder_operator
            demand(
                is_ours == (self._chain.params.chain_id, self._builder.address), "another chain or Builder"
            )
            self._chain.hub.node(operator).demand_signed(binding, binding.service_authorization_nonce)
            demand(nonce not in self._used_nonces, "the binding was used before")
        except (TimeoutError, Malformed, Refused) as error:
            raise ConnectError(Code.UNAUTHENTICATED, f"DISPATCH_STREAM_BINDING_INVALID: {error}") from None
        self._used_nonces.add(nonce)
        self.counts["binding"] += 1
        if older := self.sessions.get(operator):
            older.end(ConnectError(Code.ABORTED, "dispatch stream replaced by a newer binding"))
        session = self.sessions[operator] = Session(operator, nonce, binding.service_authorization_nonce)
        unheard = (notice for notice in self._in_force.values() if operator not in notice.acknowledged_by)
        for notice in dict.fromkeys([*self._stored[operator], *unheard]):
            self._send(session, notice)
        return session

    async def _read(self, session: Session, requests: AsyncIterator[wire.DispatchStreamRequest]) -> None:
        try:
            async for request in requests:
                if self.sessions.get(session.operator) is session:
                    self._take(session, request.frame)
            session.end(None)
        except Exception as error:  # among them a client that is gone
            session.end(
                error if isinstance(error, ConnectError) else ConnectError(Code.INTERNAL, repr(error))
            )

    def _take(self, session: Session, frame: Frame) -> None:
        kind = session.check(frame)
        if kind == "keepalive":
            session.keepalive(frame.keepalive.sent_at_ms)
        elif kind == "ack":
            session.acknowledged = max(session.acknowledged, frame.ack.acked_cursor)
            self._forget(session.operator, session.acknowledged)
        else:
            try:
                if kind == "verifier_handraise":
                    self._propose(session.operator, from_message(frame.verifier_handraise, Handraise))
                else:
                    self._check_notice(
                        session.operator, from_message(frame.verify_result_submitted, ResultNotice)
                    )
                self.counts[kind] += 1
            except (Refused, Malformed) as error:
                self.refusals.append(str(error))
            if not self._builder.faults.ignores_acks:
                session.put(ack={"acked_cursor": frame.cursor})

    def _forget(self, operator: str, acknowledged: int) -> None:
        if not self._builder.faults.ignores_acks:
            stored = self._stored[operator]
            for notice in [notice for notice, cursor in stored.items() if cursor <= acknowledged]:
                notice.acknowledged_by.add(operator)
                del stored[notice]

    def _propose(self, operator: str, hand: Handraise) -> None:
        builder, chain = self._builder, self._chain
        demand(hand.member.operator_address == operator, "the handraise is another operator's")
        demand(hand.verify_round == 1, "only round 1 is proposed")
        demand(builder.has_seen(chain.round(hand.task_id, 1).clock.opened), "the task is not followed")
        rule = partial(duties.accept_handraise, chain, hand, builder.address)
        rule()  # a Builder leaves out what the chain refuses in simulation
        if not builder.faults.never_had_data:
            chain.send(rule)

    def _check_notice(self, operator: str, notice: ResultNotice) -> None:
        self._chain.hub.node(operator).demand_signed(notice, notice.service_authorization_nonce)
        round_ = self._chain.round(notice.task_id, 1)
        key = commit_key(round_.facts.chain_id, notice.task_id, 1, operator)
        stated = notice.operator_address, notice.verify_round, notice.task_hash, notice.commit_key
        demand(stated == (operator, 1, round_.facts.task_hash, key), "the notice is not for this duty")
        demand(operator in round_.selected, "the operator is not selected")

    def _follow(self, event: Event, round_: Round) -> None:
        """An announcement leaves at once, which is before the window is drawn."""
        if round_.number != 1 or self._builder.address not in round_.builders:
            return
        if event == Event.CLOSED:
            self._in_force.pop(round_.facts.task_id, None)
        elif event in (Event.OPENED, Event.SELECTED):
            tell = partial(self._tell, event, round_)
            if lag := self._builder.faults.lag_blocks:
                self._chain.at(self._chain.height + lag, tell)
            else:
                tell()

    def _tell(self, event: Event, round_: Round) -> None:
        if event == Event.SELECTED:
            assigned = to_message(self._assignment(round_), wire.VerifierAssignmentNotifyV1)
            notice = _Notice({"verifier_assignment": assigned})
        elif self._builder.faults.never_had_data:
            return
        else:
            notice = _Notice({"open_verify": to_message(self.announcement(round_), wire.OpenVerifyV1)})
        if not round_.closed_height:
            self._in_force[round_.facts.task_id] = notice
        for session in self.sessions.values():
            self._send(session, notice)

    def _assignment(self, round_: Round) -> AssignmentNotice:
        return AssignmentNotice(
            **round_.facts.model_dump(include={"task_id", "task_hash", "output_hash", "verify_round"}),
            verifiers=tuple(SelectedVerifier(operator_address=operator) for operator in round_.selected),
            open_verify_height=round_.selected_height,
            commit_deadline_height=round_.commit_deadline,
            reveal_deadline_height=0,
            verify_deadline_height=round_.verify_deadline,
            binding=self._signer,
        ).signed_with(self._builder.identity.key)

    @property
    def _signer(self) -> Signer:
        own = self._builder.identity
        return Signer(
            chain_id=own.chain_id, builder_address=own.operator, service_authorization_nonce=own.nonce
        )

    def _send(self, session: Session, notice: _Notice) -> None:
        stored = self._stored[session.operator]
        stored[notice] = session.send(**notice.message)
        if len(stored) > MAX_STORED:
            del stored[next(iter(stored))]

    def _drop_retired(self, participant: Participant) -> None:
        if session := self.sessions.get(participant.operator):
            session.end(ConnectError(Code.INTERNAL, "the bound service key is no longer current"))

    async def _flood(self, session: Session) -> None:
        """Announcements of no Task, whose signatures are wrong."""
        while True:
            await asyncio.sleep(0.1)
            for _ in range(min(self._builder.faults.flood_rate // 10, FLOOD_BACKLOG - session.backlog)):
                hashes = ("task_id", "task_hash", "model_id", "infer_receipt_hash", "output_hash")
                forged: dict[str, Any] = dict.fromkeys(hashes, secrets.token_bytes(32)) | {
                    "worker_operator_address": session.operator,
                    "verify_round": 1,
                    "binding": self._signer.model_dump(),
                    "service_signature": secrets.token_bytes(64),
                }
                session.send(open_verify=forged)
