"""A Task's objects from one Builder, with every size checked before its bytes are fetched."""

import asyncio

from verifier.errors import InvalidEvidence, require
from verifier.network.builders.ingress import Ingress
from verifier.network.builders.objects import ObjectRef, StorageConfirmation
from verifier.network.chain.client import Chain
from verifier.network.convert import from_message
from verifier.network.errors import Advice, BuilderError, Malformed
from verifier.network.hedge import together
from verifier.network.identity import Participant
from verifier.network.proto.task_pb2 import InferReceiptV3
from verifier.protocol.bundles import MAX_MANIFEST_BYTES, Bundle, bundle_hash
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import digest
from verifier.protocol.messages import ResultReceipt
from verifier.protocol.profile import EvidenceKind, Profile
from verifier.protocol.worker import InferReceipt
from verifier.task import checks
from verifier.task.data import Output

MAX_RECEIPT_BYTES = 4096


class Builder:
    """Raises InvalidEvidence for data that fails a check, and BuilderError when none is served."""

    def __init__(self, ingress: Ingress, chain: Chain) -> None:
        self.operator = ingress.operator
        self.ingress = ingress
        self.submit_commit = ingress.submit_commit
        self.submit_result = ingress.submit_result
        self.confirm_support = ingress.confirm_support
        self._chain = chain

    async def fetch_input(self, facts: TaskFacts) -> bytes:
        data = await self._fetch_within(ObjectRef.input(facts), checks.MAX_INPUT_BYTES)
        checks.check_input(facts, data)
        return data

    async def fetch_output(self, facts: TaskFacts, worker_public_key: bytes | None = None) -> Output:
        """The Worker's receipt is only a copy of what the chain holds, so a bad one is left out."""
        ref, size, chunks = ObjectRef.output(facts), facts.output_size_bytes, facts.output_leaf_count
        is_bounded = size <= checks.MAX_OUTPUT_BYTES and chunks <= checks.MAX_OUTPUT_CHUNKS
        require(is_bounded, "size-limit", f"an output of {size:,} bytes in {chunks:,} chunks is too large")
        described = await self.ingress.metadata(ref, chunks)
        held = described.metadata.size_bytes
        require(held == size, "output-size", f"the output has {held:,} bytes, but {size:,} were committed")
        lengths = tuple(described.metadata.chunk_lengths) or (0,)  # an empty output is one empty chunk
        receipt = _accepted_receipt(facts, described.infer_receipt, worker_public_key)
        output = Output(await self.ingress.fetch(ref, size), lengths, receipt)
        await asyncio.to_thread(checks.check_output, facts, output)  # up to a million chunks to hash
        return output

    async def fetch_bundle(self, facts: TaskFacts, profile: Profile, kind: EvidenceKind) -> Bundle:
        """The manifest is checked. Whether the artifacts open the commitment is for the caller to check."""
        checks.check_facts(facts, profile)
        ref = ObjectRef.worker_manifest(facts, kind)
        manifest = await self._fetch_within(ref, MAX_MANIFEST_BYTES)
        listed = checks.check_manifest(facts, profile, kind, manifest).artifacts
        contents = await together(
            *(self.ingress.fetch(ref.artifact(item.content_hash), item.size_bytes) for item in listed)
        )
        return Bundle(manifest, {item.artifact_id: data for item, data in zip(listed, contents, strict=True)})

    async def store_bundle(
        self, facts: TaskFacts, bundle: Bundle, receipt: ResultReceipt
    ) -> StorageConfirmation:
        """Upload our bundle and finalize it. This sends the salt, so it belongs in the reveal phase."""
        ref = ObjectRef.verifier_manifest(
            facts, receipt.verifier_operator_address, bundle_hash(bundle.manifest)
        )
        for data in bundle.artifacts.values():
            await self.ingress.upload(ref.artifact(digest(data)), data)
        await self.ingress.upload(ref, bundle.manifest)
        confirmation = await self.ingress.finalize(facts, receipt)
        key = await self._chain.service_key(self.operator, Participant.BUILDER)
        # A Builder repeats the confirmation that it first gave, which may be under its previous key.
        signer = key and key.public_key_for(confirmation.service_authorization_nonce)
        expected = {
            "chain_id": facts.chain_id,
            "builder_operator_address": self.operator,
            "object_ref": ref,
            "size_bytes": len(bundle.manifest),
            "artifact_total_size_bytes": sum(map(len, bundle.artifacts.values())),
        }
        for holds, reason in (
            *(
                (getattr(confirmation, name) == value, f"has another {name}")
                for name, value in expected.items()
            ),
            (signer and confirmation.is_signed_by(signer), "has no valid signature"),
            (confirmation.retention_until_height > await self._chain.height(), "has already run out"),
        ):
            if not holds:
                raise BuilderError(
                    self.operator, "malformed", f"its confirmation {reason}", Advice.NEXT_BUILDER
                )
        return confirmation

    async def _fetch_within(self, ref: ObjectRef, limit: int) -> bytes:
        size = (await self.ingress.metadata(ref)).metadata.size_bytes
        name = ref.object_kind.name.lower()
        require(size <= limit, "size-limit", f"the {name} has {size:,} bytes; the limit is {limit:,}")
        return await self.ingress.fetch(ref, size)


def _accepted_receipt(facts: TaskFacts, message: InferReceiptV3, key: bytes | None) -> InferReceipt | None:
    if message.ByteSize() > MAX_RECEIPT_BYTES:
        return None
    try:
        receipt = from_message(message, InferReceipt)
        checks.check_infer_receipt(facts, receipt, key)
    except (Malformed, InvalidEvidence):
        return None
    return receipt
