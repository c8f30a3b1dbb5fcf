"""A Task's objects, under the references that Verifiers ask for."""

from collections.abc import Iterable
from dataclasses import dataclass

from verifier.devnet.faults import Part
from verifier.network.builders.objects import READY, ObjectRef
from verifier.network.convert import to_message
from verifier.network.proto import nexus_pb2, task_pb2
from verifier.protocol.bundles import bundle_hash
from verifier.protocol.framing import digest
from verifier.protocol.profile import EvidenceKind
from verifier.task.data import Output, TaskData

STORED = 1  # the readiness of an upload until it is finalized


@dataclass(repr=False)
class Stored:
    data: bytes
    part: Part | None = None  # None for a Verifier's own upload
    readiness: int = READY
    media_type: str = ""
    output: Output | None = None
    summary: nexus_pb2.EvidenceBundleSummaryV1 | None = None  # for a manifest

    def metadata(self, ref: nexus_pb2.TaskDataObjectRefV1) -> nexus_pb2.TaskDataObjectMetadataV1:
        lengths = self.output.chunk_lengths if self.output else ()
        return nexus_pb2.TaskDataObjectMetadataV1(
            object_ref=ref,
            size_bytes=len(self.data),
            media_type=self.media_type,
            readiness=self.readiness,
            chunk_lengths=lengths,
            output_leaf_count=len(lengths),
        )

    def receipt(self) -> task_pb2.InferReceiptV3 | None:
        receipt = self.output.receipt if self.output else None
        return to_message(receipt, task_pb2.InferReceiptV3) if receipt else None


def spell(hashed: bytes) -> str:
    return f"0x{hashed.hex()}"


def bundle_summary(
    manifest: bytes, schema_hash: bytes, sizes: list[int]
) -> nexus_pb2.EvidenceBundleSummaryV1:
    return nexus_pb2.EvidenceBundleSummaryV1(
        evidence_manifest_hash=spell(bundle_hash(manifest)),
        evidence_schema_hash=spell(schema_hash),
        artifact_count=len(sizes),
        artifact_total_size_bytes=sum(sizes),
        manifest_size_bytes=len(manifest),
    )


class WorkerObjects:
    """What the Worker gave the Builders, unchecked. They all serve this one copy."""

    def __init__(self, task: TaskData, withheld: Iterable[Part] = ()) -> None:
        facts = task.facts
        self.withheld = set(withheld)
        self.objects = {ObjectRef.output(facts): Stored(task.output.data, "output", output=task.output)}
        if task.input is not None:
            self.objects[ObjectRef.input(facts)] = Stored(task.input, "input")
        for bundle, kind in (
            (task.tokens, EvidenceKind.WORKER_TOKEN_OPENING),
            (task.values, EvidenceKind.WORKER_VALUE_OPENING),
        ):
            part: Part = "tokens" if kind == EvidenceKind.WORKER_TOKEN_OPENING else "values"
            ref, artifacts = ObjectRef.worker_manifest(facts, kind), bundle.artifacts.values()
            summary = bundle_summary(bundle.manifest, facts.evidence_schema_hash, list(map(len, artifacts)))
            self.objects[ref] = Stored(bundle.manifest, part, summary=summary)
            self.objects |= {ref.artifact(digest(data)): Stored(data, part) for data in artifacts}
