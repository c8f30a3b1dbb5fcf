"""The RPCs that a Verifier calls, apart from the stream."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Collection
from functools import partial
from itertools import count

from connectrpc.code import Code
from connectrpc.errors import ConnectError

from verifier.devnet.builder.access import Access, data_error, insist, read_hash, read_ref
from verifier.devnet.builder.store import STORED, Stored, WorkerObjects, bundle_summary, spell
from verifier.devnet.builder.streams import Streams
from verifier.devnet.chain import duties, support
from verifier.devnet.chain.machine import Chain, Event
from verifier.devnet.chain.rules import Conflict, Missing, Refused, TooEarly, Unauthorized, demand, no_effect
from verifier.devnet.chain.state import Round
from verifier.devnet.ledger import Ledger
from verifier.errors import InvalidEvidence
from verifier.network.builders import objects
from verifier.network.builders.objects import READY, ByteRange, ObjectKind, ObjectRef, StorageConfirmation
from verifier.network.chain.transactions import SupportConfirmation
from verifier.network.convert import decode, from_message, to_message
from verifier.network.proto import hub_pb2
from verifier.network.proto import nexus_pb2 as nexus
from verifier.protocol.bundles import ARTIFACT_IDS, BundleManifest, bundle_hash
from verifier.protocol.framing import digest
from verifier.protocol.messages import ResultReceipt, VerifyCommit, commit_key
from verifier.protocol.profile import EvidenceKind

MAX_CHUNK_BYTES = 256 << 10
MAX_RANGE_BYTES = 8 << 20
MAX_UPLOAD_BYTES = 8 << 20  # a real Builder takes 1 GiB; this one keeps uploads in memory
_OWN = EvidenceKind.VERIFIER_VALUE_OPENING
_RELAY_CODES = {
    Missing: Code.NOT_FOUND,
    TooEarly: Code.FAILED_PRECONDITION,
    Unauthorized: Code.PERMISSION_DENIED,
}
_SUPPORT_CODES = {Unauthorized: Code.UNAUTHENTICATED, Conflict: Code.ALREADY_EXISTS}


class Builder(Access):
    def __init__(self, chain: Chain, ledger: Ledger, tasks: dict[bytes, WorkerObjects]) -> None:
        super().__init__(chain)
        self.url = ""
        self.uploads: defaultdict[bytes, dict[ObjectRef, Stored]] = defaultdict(dict)  # by Task id
        self.confirmations: defaultdict[bytes, dict[str, StorageConfirmation]] = defaultdict(dict)
        self.streams = Streams(self)
        self._ledger, self._tasks = ledger, tasks
        self._uploading: set[ObjectRef] = set()
        chain.watchers.append(self._prune)

    @property
    def bound(self) -> Collection[str]:
        """The operators that hold a stream."""
        return self.streams.sessions.keys()

    async def metadata(self, request: nexus.GetTaskDataMetadataRequest) -> nexus.GetTaskDataMetadataResponse:
        ref = read_ref(request.object_ref)
        body = objects.metadata_body(ref)
        stored = self._find(ref, *self.admit(request.request_auth, "GetTaskDataMetadata", body, ref.task_id))
        if stored is None:
            return nexus.GetTaskDataMetadataResponse()
        return nexus.GetTaskDataMetadataResponse(
            metadata=stored.metadata(request.object_ref),
            evidence_bundle=stored.summary,
            infer_receipt=stored.receipt(),
            retain_until_height=self._lease,
        )

    async def fetch(self, request: nexus.FetchTaskDataRequest) -> AsyncIterator[nexus.FetchTaskDataResponse]:
        ref = read_ref(request.object_ref)
        span = from_message(request.range, ByteRange) if request.HasField("range") else None
        body = objects.fetch_body(ref, span)
        stored = self._find(ref, *self.admit(request.request_auth, "FetchTaskData", body, ref.task_id))
        if stored is None:
            raise data_error("NOT_FOUND", "no such object")
        insist(stored.readiness == READY, "NOT_READY", "the object is not ready")
        size = len(stored.data)
        start, length = (span.offset, span.length) if span else (0, size)
        insist(
            0 < length <= MAX_RANGE_BYTES and start + length <= size, "RANGE_INVALID", "range is not servable"
        )
        served = nexus.ByteRangeV1(offset=start, length=length)
        frame = nexus.FetchTaskDataResponse
        yield frame(
            header=frame.Header(
                object_ref=request.object_ref,
                total_size_bytes=size,
                media_type=stored.media_type,
                served_range=served,
            )
        )
        data, endless = stored.data[start : start + length], self.faults.endless
        if self.faults.corrupting:
            data = data[:-1] + bytes([data[-1] ^ 1])
        if self.faults.truncating:
            data = data[: length // 2]
        for offset in range(0, len(data), MAX_CHUNK_BYTES):
            chunk = data[offset : offset + MAX_CHUNK_BYTES]
            is_last = offset + len(chunk) == length and not endless
            yield frame(chunk=frame.Chunk(offset=start + offset, data=chunk, eof=is_last))
        for offset in count(start + length, MAX_CHUNK_BYTES) if endless else ():
            yield frame(chunk=frame.Chunk(offset=offset, data=bytes(MAX_CHUNK_BYTES)))
            await asyncio.sleep(0)

    async def upload(
        self, frames: AsyncIterator[nexus.UploadTaskResultObjectRequest]
    ) -> nexus.UploadTaskResultObjectResponse:
        header = (await anext(frames, nexus.UploadTaskResultObjectRequest())).header
        ref, size = read_ref(header.object_ref), header.size_bytes
        body = objects.upload_body(ref, size, header.media_type)
        operator, round_ = self.admit(header.request_auth, "UploadTaskResultObject", body, ref.task_id)
        manifest = ObjectRef.verifier_manifest(round_.facts, operator, ref.content_hash)
        is_own = ref in (manifest, manifest.artifact(ref.content_hash))
        insist(is_own, "UNAUTHORIZED", "a verifier may upload only its own bundle")
        is_manifest = ref.object_kind == ObjectKind.EVIDENCE_MANIFEST
        insist(is_manifest or not header.media_type, "MALFORMED", "an artifact has no media_type")
        insist(size <= MAX_UPLOAD_BYTES, "CAPACITY", f"an upload may have {MAX_UPLOAD_BYTES} bytes")
        insist(ref not in self._uploading, "CONFLICT", "upload already active")
        self._uploading.add(ref)
        data = bytearray()
        try:
            async for frame in frames:
                data += frame.chunk
                fits = 0 < len(frame.chunk) <= MAX_CHUNK_BYTES and len(data) <= size
                insist(fits, "MALFORMED", "a chunk is empty, too long, or past size_bytes")
        finally:
            self._uploading.remove(ref)
        insist(0 < len(data) == size, "MALFORMED", "the chunks do not total size_bytes")
        hashed = (bundle_hash if is_manifest else digest)(bytes(data))
        insist(hashed == ref.content_hash, "HASH_MISMATCH", "the bytes do not hash to content_hash")
        uploads = self.uploads[ref.task_id]
        repeated = ref in uploads
        stored = uploads.setdefault(ref, Stored(bytes(data), None, STORED, header.media_type))
        return nexus.UploadTaskResultObjectResponse(
            accepted=True, idempotent=repeated, metadata=stored.metadata(header.object_ref)
        )

    async def finalize(
        self, request: nexus.FinalizeVerifierEvidenceRequest
    ) -> nexus.FinalizeVerifierEvidenceResponse:
        receipt = from_message(request.receipt, ResultReceipt)
        self._ledger.saw(receipt, "finalize")
        ids = map(read_hash, (request.task_hash, request.session_id, request.task_id))
        named = next(ids), next(ids), next(ids), request.verify_round, request.verifier_operator
        body = objects.finalize_body(*named, receipt.signing_digest(), digest(receipt.service_signature))
        operator, round_ = self.admit(request.request_auth, "FinalizeVerifierEvidence", body, receipt.task_id)
        facts = round_.facts
        is_own = (receipt.verify_round, receipt.verifier_operator_address) == (round_.number, operator)
        is_own &= named == (facts.task_hash, facts.session_id, facts.task_id, round_.number, operator)
        signed = self.chain.hub.nodes[operator].has_signed(
            receipt.service_authorization_nonce, receipt.signing_digest(), receipt.service_signature
        )
        insist(is_own and signed, "UNAUTHORIZED", "the receipt is not the requester's own for this round")
        ref = ObjectRef.verifier_manifest(facts, operator, receipt.verifier_evidence_bundle_hash)
        given = self.confirmations[facts.task_id]
        repeated = operator in given
        if not repeated:
            given[operator] = self._confirm(ref, round_, receipt)
        insist(given[operator].object_ref == ref, "CONFLICT", "another bundle was finalized for this round")
        confirmation = to_message(given[operator], nexus.BuilderStorageConfirmationV1)
        return nexus.FinalizeVerifierEvidenceResponse(
            accepted=True, idempotent=repeated, evidence_bundle_confirmation=confirmation
        )

    async def submit_commit(
        self, request: nexus.SubmitVerifyCommitRequest
    ) -> nexus.SubmitVerifyCommitResponse:
        commit = from_message(request.commit, VerifyCommit)
        self._ledger.saw(commit, "builder")
        key = commit_key(
            commit.chain_id, commit.task_id, commit.verify_round, commit.verifier_operator_address
        )
        return nexus.SubmitVerifyCommitResponse(
            relay_accepted=True,
            idempotent=await self._relay(commit),
            commit_key=spell(key),
            verify_commit_signing_digest=spell(commit.signing_digest()),
        )

    async def submit_result(
        self, request: nexus.SubmitVerifyResultRequest
    ) -> nexus.SubmitVerifyResultResponse:
        """`result_payload_hash` stays empty, as it does from the real Builder."""
        receipt = from_message(request.receipt, ResultReceipt)
        self._ledger.saw(receipt, "builder")
        return nexus.SubmitVerifyResultResponse(
            relay_accepted=True,
            idempotent=await self._relay(receipt),
            result_receipt_signing_digest=spell(receipt.signing_digest()),
        )

    async def confirm_support(
        self, request: nexus.SubmitModelSupportConfirmationRequest
    ) -> nexus.SubmitModelSupportConfirmationResponse:
        if self.faults.relay_not_offered:
            raise ConnectError(Code.UNIMPLEMENTED, "support confirmations are not relayed")
        message = decode(request.confirmation, hub_pb2.ModelSupportConfirmationV1)
        message.DiscardUnknownFields()
        insist(message.SerializeToString() == request.confirmation, "MALFORMED", "unknown or doubled fields")
        confirmation = from_message(
            message, SupportConfirmation, chain_id=self.identity.chain_id, epoch_index=request.epoch_index
        )
        rule = partial(support.confirm, self.chain.hub, confirmation)
        try:
            repeated = rule() is no_effect
        except Refused as refusal:
            code = _SUPPORT_CODES.get(type(refusal), Code.FAILED_PRECONDITION)
            raise ConnectError(code, str(refusal)) from None
        if not (repeated or self.faults.relay_drops):
            self.chain.send(rule)
        return nexus.SubmitModelSupportConfirmationResponse(
            relay_accepted=True,
            idempotent=repeated,
            confirmation_signing_digest=spell(confirmation.signing_digest()),
        )

    async def _relay(self, message: VerifyCommit | ResultReceipt) -> bool:
        """Queue it for the next block. True if the chain has it already."""
        if self.faults.relay_not_offered or message.verify_round != 1:
            raise ConnectError(
                Code.FAILED_PRECONDITION, "NEXUS_INGRESS_RELAY_NOT_OFFERED: submit it directly"
            )
        try:
            round_ = self.chain.round(message.task_id, message.verify_round)
            stage = round_.selected_height if isinstance(message, VerifyCommit) else round_.reveal_height
            demand(self.has_seen(stage), "the task has not reached this stage", TooEarly)
            repeated = duties.accept_message(self.chain, message) is no_effect
        except Refused as refusal:
            raise ConnectError(_RELAY_CODES.get(type(refusal), Code.INVALID_ARGUMENT), str(refusal)) from None
        if not (repeated or self.faults.relay_drops):
            self.chain.send(lambda: duties.accept_message(self.chain, message))
        if self.faults.relay_holds and not repeated:
            block = asyncio.Event()
            self.chain.at(self.chain.height + 1, block.set)
            await block.wait()
        return repeated

    @property
    def _lease(self) -> int:
        return self.chain.height + self.chain.params.max_evidence_retention_blocks

    def _find(self, ref: ObjectRef, operator: str, round_: Round) -> Stored | None:
        if ref.evidence_kind == _OWN:
            insist(ref.producer_operator == operator, "UNAUTHORIZED", "the bundle is another verifier's")
        task = self._tasks[ref.task_id]
        stored = task.objects.get(ref) or self.uploads[ref.task_id].get(ref)
        if stored is None or stored.part in task.withheld | self.faults.withheld:
            return None
        too_soon = (
            stored.part == "values"
            and self.faults.values_at_reveal
            and not self.has_seen(round_.reveal_height)
        )
        insist(not too_soon, "NOT_READY", "the object is not ready")
        return stored

    def _confirm(self, ref: ObjectRef, round_: Round, receipt: ResultReceipt) -> StorageConfirmation:
        """Check the uploaded bundle against the receipt, and make it READY."""
        uploads, facts = self.uploads[ref.task_id], round_.facts
        insist(ref in uploads, "NOT_FOUND", "the manifest has not been uploaded")
        data = uploads[ref].data
        try:
            manifest = BundleManifest.from_canonical(data, "manifest")
        except InvalidEvidence as error:
            raise data_error("MALFORMED", str(error)) from None
        listed, scope = manifest.artifacts, facts.verifier_scope(receipt.verifier_operator_address)
        fits = (
            manifest == BundleManifest.of(scope, _OWN, facts.evidence_schema_hash, listed)
            and tuple(artifact.artifact_id for artifact in listed) == ARTIFACT_IDS[_OWN]
            and listed[0].content_hash == receipt.aggregate_proof_hash
            and len(data) == receipt.verifier_evidence_manifest_size_bytes
        )
        insist(fits, "HASH_MISMATCH", "the manifest does not match the task and the receipt")
        proof, size = uploads.get(ref.artifact(listed[0].content_hash)), listed[0].size_bytes
        if proof is None or len(proof.data) != size:
            raise data_error("NOT_FOUND", "the aggregate proof has not been uploaded")
        proof.readiness = uploads[ref].readiness = READY
        uploads[ref].summary = bundle_summary(data, facts.evidence_schema_hash, [size])
        return StorageConfirmation(
            chain_id=facts.chain_id,
            builder_operator_address=self.address,
            service_authorization_nonce=self.identity.nonce,
            object_ref=ref,
            size_bytes=len(data),
            artifact_total_size_bytes=size,
            retention_until_height=self._lease,
        ).signed_with(self.identity.key)

    def _prune(self, event: Event, round_: Round) -> None:
        if event == Event.PRUNED:
            self.uploads.pop(round_.facts.task_id, None)
            self.confirmations.pop(round_.facts.task_id, None)
