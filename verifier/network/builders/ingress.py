"""The calls of one Builder's IngressAPI: signed, retried briefly, and bounded in time and size."""

import asyncio
import re
import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import httpx
from tenacity import AsyncRetrying, retry_if_exception, stop_after_attempt, wait_exponential

from verifier.network.builders import objects
from verifier.network.builders.connect import Channel, ConnectError
from verifier.network.builders.objects import SERVICE, ByteRange, ObjectRef, RequestAuth, StorageConfirmation
from verifier.network.builders.stream import MAX_FRAME_BYTES, Stream
from verifier.network.chain.transactions import SupportConfirmation
from verifier.network.convert import decode, from_message, to_message
from verifier.network.errors import Advice, BuilderError, Malformed
from verifier.network.http import PinMismatch, describe, tls_failure
from verifier.network.identity import Identity
from verifier.network.proto import hub_pb2, task_pb2
from verifier.network.proto import nexus_pb2 as nexus
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import digest
from verifier.protocol.messages import ResultReceipt, VerifyCommit, commit_key

# A Builder accepts an expiry from its own height to at least 20 blocks ahead, and usually far more. Our
# endpoints may be behind it, so these leads over our height are tried in turn.
EXPIRY_LEADS = 10, 30, 600
MAX_RANGE_BYTES, MIN_RANGE_BYTES = 8 << 20, 4 << 10
UPLOAD_CHUNK_BYTES = MAX_REPLY_BYTES = 64 << 10
ATTEMPTS = 3

ADVICE = {
    **dict.fromkeys(("unavailable", "resource_exhausted", "internal", "deadline_exceeded"), Advice.RETRY),
    # Also the answer of a Builder that has not yet seen our selection, or this stage.
    **dict.fromkeys(("permission_denied", "failed_precondition"), Advice.RETRY),
    **dict.fromkeys(("invalid_argument", "data_loss"), Advice.STOP),
}
# Words in an error's message that say more than its code.
ADVICE_BY_MESSAGE = {
    "NEXUS_INGRESS_RELAY_NOT_OFFERED": Advice.SELF_RESCUE,
    "upload already active": Advice.RETRY,  # an earlier attempt of ours has not timed out there yet
}

T = TypeVar("T")


@dataclass(frozen=True)
class Timeouts:
    """In seconds."""

    stall: float = 5.0  # the longest silence
    call: float = 15.0  # a whole call with its retries, plus its bytes at `least_rate`
    least_rate: float = 256 << 10  # bytes a second
    relay: float = 30.0  # a Builder may hold a commit or reveal for some 20 s, until it is in a block
    probe: float = 5.0  # between keepalives on the stream; it is given up after three with no echo


class Ingress:
    """Every failure is a BuilderError."""

    def __init__(
        self,
        operator: str,
        channel: Channel,
        identity: Callable[[], Identity],
        height: Callable[[], Awaitable[int]],
        timeouts: Timeouts,
    ) -> None:
        self.operator = operator
        self._channel = channel
        self._identity = identity
        self._height = height
        self._timeouts = timeouts
        self._range_bytes = MAX_RANGE_BYTES
        self._leads = deque(EXPIRY_LEADS)  # the first is in use

    async def health(self) -> None:
        await self._call(lambda: self._channel.get("/healthz", MAX_REPLY_BYTES, self._timeouts.stall))

    @asynccontextmanager
    async def stream(self) -> AsyncIterator[Stream]:
        """A new dispatch stream, with its binding sent. This ends any older one of our operator."""
        with self._classified():
            duplex = self._channel.duplex(f"{SERVICE}/DispatchStream", MAX_FRAME_BYTES, self._timeouts.stall)
            async with duplex as (write, read):
                yield Stream(self.operator, self._identity(), write, read, self._timeouts.probe)

    async def metadata(self, ref: ObjectRef, chunks: int = 0) -> nexus.GetTaskDataMetadataResponse:
        """Of an object that is ready. `chunks` is the number of chunk lengths to expect."""

        async def attempt() -> nexus.GetTaskDataMetadataResponse:
            path = f"{SERVICE}/GetTaskDataMetadata"
            auth = await self._sign(path, objects.metadata_body(ref))
            request = nexus.GetTaskDataMetadataRequest(object_ref=_wire(ref), request_auth=auth)
            data = await self._channel.unary(
                path, request, MAX_REPLY_BYTES + 6 * chunks, self._timeouts.stall
            )
            response = decode(data, nexus.GetTaskDataMetadataResponse)
            if not response.HasField("metadata"):
                raise ConnectError("not_found", f"it does not hold the {ref.object_kind.name.lower()}")
            _expect(
                from_message(response.metadata.object_ref, ObjectRef) == ref, "it describes another object"
            )
            if response.metadata.readiness != objects.READY:
                raise ConnectError("unavailable", f"the {ref.object_kind.name.lower()} is not ready")
            return response

        return await self._call(attempt)

    async def fetch(self, ref: ObjectRef, size: int) -> bytes:
        """An object whose size the caller has checked. What arrived before a break is not fetched again."""
        data = bytearray()

        async def attempt() -> None:
            start, length = len(data), min(self._range_bytes, size - len(data))
            try:
                await self._fetch_range(ref, ByteRange(offset=start, length=length), size, data)
            except (ConnectError, httpx.TransportError) as error:
                if (
                    isinstance(error, ConnectError)
                    and error.code == "out_of_range"
                    and length > MIN_RANGE_BYTES
                ):
                    self._range_bytes = max(length // 4, MIN_RANGE_BYTES)
                elif len(data) == start:
                    raise

        with self._classified():
            async with asyncio.timeout(self._timeouts.call + size / self._timeouts.least_rate):
                while len(data) < size:
                    await self._call(
                        attempt, self._timeouts.call + MAX_RANGE_BYTES / self._timeouts.least_rate
                    )
        return bytes(data)

    async def _fetch_range(self, ref: ObjectRef, span: ByteRange, size: int, data: bytearray) -> None:
        path, end = f"{SERVICE}/FetchTaskData", span.offset + span.length
        request = nexus.FetchTaskDataRequest(
            object_ref=_wire(ref),
            range=to_message(span, nexus.ByteRangeV1),
            request_auth=await self._sign(path, objects.fetch_body(ref, span)),
        )
        frames = self._channel.stream(path, [request], span.length + MAX_REPLY_BYTES, self._timeouts.stall)
        async with aclosing(frames):
            header = decode(await anext(frames, b""), nexus.FetchTaskDataResponse).header
            served = from_message(header.object_ref, ObjectRef), from_message(header.served_range, ByteRange)
            _expect(served == (ref, span), "it serves another object or range than was asked for")
            total = header.total_size_bytes
            _expect(total == size, f"it serves an object of {total:,} bytes, not {size:,}")
            async for frame in frames:
                chunk = decode(frame, nexus.FetchTaskDataResponse).chunk
                piece = chunk.data
                _expect(chunk.offset == len(data), "its chunks leave a gap or overlap")
                _expect(0 < len(piece) <= end - len(data), "a chunk is empty or passes the end of the range")
                data += piece
                _expect(chunk.eof == (len(data) == end), "eof is not on the last chunk of the range")
        _expect(len(data) == end, "the range is cut short")

    async def upload(self, ref: ObjectRef, data: bytes) -> None:
        async def attempt() -> None:
            path, frame = f"{SERVICE}/UploadTaskResultObject", nexus.UploadTaskResultObjectRequest
            auth = await self._sign(path, objects.upload_body(ref, len(data)))
            requests = [
                frame(header=frame.Header(object_ref=_wire(ref), size_bytes=len(data), request_auth=auth))
            ]
            for start in range(0, len(data), UPLOAD_CHUNK_BYTES):
                requests.append(frame(chunk=data[start : start + UPLOAD_CHUNK_BYTES]))
            async with aclosing(
                self._channel.stream(path, requests, MAX_REPLY_BYTES, self._timeouts.stall)
            ) as replies:
                response = decode(await anext(replies, b""), nexus.UploadTaskResultObjectResponse)
                _expect(await anext(replies, None) is None, "it answers an upload twice")
            _expect(response.accepted, "it did not accept the upload")

        await self._call(attempt)

    async def finalize(self, facts: TaskFacts, receipt: ResultReceipt) -> StorageConfirmation:
        """Sends the salt. The confirmation is as yet unchecked."""
        ids = facts.task_hash, facts.session_id, facts.task_id
        duty = receipt.verify_round, receipt.verifier_operator_address
        body = objects.finalize_body(*ids, *duty, receipt.signing_digest(), digest(receipt.service_signature))

        async def attempt() -> StorageConfirmation:
            path = f"{SERVICE}/FinalizeVerifierEvidence"
            request = nexus.FinalizeVerifierEvidenceRequest(
                task_hash=f"0x{facts.task_hash.hex()}",
                session_id=f"0x{facts.session_id.hex()}",
                task_id=f"0x{facts.task_id.hex()}",
                verify_round=receipt.verify_round,
                verifier_operator=receipt.verifier_operator_address,
                receipt=to_message(receipt, task_pb2.ResultReceiptV3),
                request_auth=await self._sign(path, body),
            )
            data = await self._channel.unary(path, request, MAX_REPLY_BYTES, self._timeouts.stall)
            response = decode(data, nexus.FinalizeVerifierEvidenceResponse)
            _expect(response.accepted, "it did not accept the bundle")
            return from_message(response.evidence_bundle_confirmation, StorageConfirmation)

        with _withholding_salt():
            return await self._call(attempt)

    async def submit_commit(self, commit: VerifyCommit) -> None:
        """Success means only that the Builder took it. The chain must be asked whether it landed."""
        request = nexus.SubmitVerifyCommitRequest(commit=to_message(commit, task_pb2.VerifyCommitV1))
        key = commit_key(
            commit.chain_id, commit.task_id, commit.verify_round, commit.verifier_operator_address
        )

        async def attempt() -> None:
            path = f"{SERVICE}/SubmitVerifyCommit"
            data = await self._channel.unary(path, request, MAX_REPLY_BYTES, self._timeouts.relay)
            response = decode(data, nexus.SubmitVerifyCommitResponse)
            _expect(response.relay_accepted, "it did not accept the commit")
            is_ours = _spells(response.verify_commit_signing_digest, commit.signing_digest())
            _expect(is_ours and _spells(response.commit_key, key), "it acknowledges another commit")

        await self._relay(attempt)

    async def submit_result(self, receipt: ResultReceipt, payload_hash: bytes | None = None) -> None:
        """Sends the salt. As for a commit, success is not inclusion."""
        request = nexus.SubmitVerifyResultRequest(receipt=to_message(receipt, task_pb2.ResultReceiptV3))

        async def attempt() -> None:
            path = f"{SERVICE}/SubmitVerifyResult"
            data = await self._channel.unary(path, request, MAX_REPLY_BYTES, self._timeouts.relay)
            response = decode(data, nexus.SubmitVerifyResultResponse)
            _expect(response.relay_accepted, "it did not accept the reveal")
            is_ours = _spells(response.result_receipt_signing_digest, receipt.signing_digest())
            # Builders may leave the payload hash empty.
            echoed = response.result_payload_hash
            is_same_payload = not payload_hash or not echoed or _spells(echoed, payload_hash)
            _expect(is_ours and is_same_payload, "it acknowledges another reveal")

        with _withholding_salt():
            await self._relay(attempt)

    async def confirm_support(self, confirmation: SupportConfirmation) -> None:
        """Success means that it is queued. Only the support's own row on the chain shows a renewal."""
        request = nexus.SubmitModelSupportConfirmationRequest(
            epoch_index=confirmation.epoch_index,
            confirmation=to_message(confirmation, hub_pb2.ModelSupportConfirmationV1).SerializeToString(),
        )

        async def attempt() -> None:
            path = f"{SERVICE}/SubmitModelSupportConfirmation"
            data = await self._channel.unary(path, request, MAX_REPLY_BYTES, self._timeouts.stall)
            response = decode(data, nexus.SubmitModelSupportConfirmationResponse)
            _expect(response.relay_accepted, "it did not accept the confirmation")
            is_ours = _spells(response.confirmation_signing_digest, confirmation.signing_digest())
            _expect(is_ours, "it acknowledges another confirmation")

        await self._relay(attempt)

    async def _relay(self, attempt: Callable[[], Awaitable[None]]) -> None:
        try:
            await self._call(attempt, self._timeouts.relay)
        except BuilderError as error:
            if error.code == "unimplemented":
                raise BuilderError(self.operator, error.code, error.reason, Advice.SELF_RESCUE) from None
            raise

    async def _sign(self, path: str, body_digest: bytes) -> nexus.TaskDataRequestAuthV1:
        expiry_height = await self._height() + self._leads[0]
        identity = self._identity()
        auth = RequestAuth(
            chain_id=identity.chain_id,
            builder_operator_address=self.operator,
            rpc_method=path,
            body_digest=body_digest,
            requester_address=identity.operator,
            service_authorization_nonce=identity.nonce,
            request_nonce=secrets.token_bytes(32),
            expiry_height=expiry_height,
        )
        signed = auth.replace(signature=identity.key.sign(auth.signing_digest()))
        return to_message(signed, nexus.TaskDataRequestAuthV1)

    async def _call(self, attempt: Callable[[], Awaitable[T]], seconds: float | None = None) -> T:
        async def classified() -> T:
            lead = self._leads[0]
            with self._classified():
                try:
                    return await attempt()
                except ConnectError as error:
                    # Requests that fail together move it on only once.
                    if "NEXUS_DATA_EXPIRED" in str(error) and lead == self._leads[0]:
                        self._leads.rotate(-1)
                    raise

        retrying = AsyncRetrying(
            retry=retry_if_exception(lambda error: getattr(error, "advice", None) is Advice.RETRY),
            stop=stop_after_attempt(ATTEMPTS),
            wait=wait_exponential(multiplier=0.05),
            reraise=True,
        )
        with self._classified():
            async with asyncio.timeout(seconds or self._timeouts.call):
                return await retrying(classified)

    @contextmanager
    def _classified(self) -> Iterator[None]:
        try:
            yield
        except (ConnectError, Malformed, httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise BuilderError(self.operator, *_classify(error)) from None


def _classify(error: Exception) -> tuple[str, str, Advice]:
    if isinstance(error, ConnectError):
        told = (advice for words, advice in ADVICE_BY_MESSAGE.items() if words in str(error))
        return error.code, str(error), next(told, ADVICE.get(error.code, Advice.NEXT_BUILDER))
    if isinstance(error, Malformed):
        return "malformed", str(error), Advice.NEXT_BUILDER
    if isinstance(error, TimeoutError | httpx.TimeoutException):
        return "timeout", describe(error), Advice.NEXT_BUILDER
    if isinstance(refused := tls_failure(error), PinMismatch):
        return "pin", describe(refused), Advice.NEXT_BUILDER
    if refused:
        return (
            "tls",
            f"its descriptor says TLS, but the handshake failed: {describe(refused)}",
            Advice.NEXT_BUILDER,
        )
    return "connection", describe(error), Advice.RETRY


@contextmanager
def _withholding_salt() -> Iterator[None]:
    """A Builder's error may repeat the request, and errors are logged."""
    try:
        yield
    except BuilderError as error:
        reason = re.sub(r"[0-9a-fA-F]{16,}|[\w+/]{43}=", "<withheld>", error.reason)
        raise BuilderError(error.builder, error.code, reason, error.advice) from None


def _wire(ref: ObjectRef) -> nexus.TaskDataObjectRefV1:
    return to_message(ref, nexus.TaskDataObjectRefV1)


def _spells(echo: str, expected: bytes) -> bool:
    """The Builders whose relay we have read leave the prefix out."""
    return echo.removeprefix("0x") == expected.hex()


def _expect(holds: object, reason: str) -> None:
    if not holds:
        raise Malformed(reason)
