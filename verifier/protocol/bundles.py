"""Evidence bundles: a canonical JSON manifest and the artifacts that it lists."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

from pydantic import PlainSerializer

from verifier.protocol.framing import digest, hash_payload
from verifier.protocol.profile import EvidenceKind
from verifier.protocol.records import U32, U64, Address, Hash, Items, Record
from verifier.protocol.values import Scope

# The wire allows 32 MiB, but the artifact lists below leave no valid manifest near this size.
MAX_MANIFEST_BYTES = 65_536
ARTIFACT_IDS = {
    EvidenceKind.WORKER_TOKEN_OPENING: ("generated_token_ids", "generation_params", "input_token_ids"),
    EvidenceKind.WORKER_VALUE_OPENING: ("worker_values",),
    EvidenceKind.VERIFIER_VALUE_OPENING: ("aggregate_proof",),
}


class Artifact(Record):
    artifact_id: str
    content_hash: Hash
    size_bytes: Annotated[U64, PlainSerializer(str, when_used="json")]


class BundleManifest(Record):
    manifest_version: Literal[1] = 1
    chain_id: str
    task_id: Hash
    task_hash: Hash
    verify_round: U32
    producer_kind: Literal["WORKER", "VERIFIER"]
    producer_operator: Address
    evidence_kind: EvidenceKind
    evidence_schema_hash: Hash
    artifacts: Items[Artifact]

    @classmethod
    def of(
        cls, scope: Scope, kind: EvidenceKind, schema_hash: bytes, artifacts: tuple[Artifact, ...]
    ) -> Self:
        return cls(
            chain_id=scope.chain_id,
            task_id=scope.task_id,
            task_hash=scope.task_hash,
            verify_round=scope.verify_round,
            producer_kind="VERIFIER" if kind == EvidenceKind.VERIFIER_VALUE_OPENING else "WORKER",
            producer_operator=scope.operator,
            evidence_kind=kind,
            evidence_schema_hash=schema_hash,
            artifacts=artifacts,
        )


@dataclass(frozen=True, repr=False)
class Bundle:
    """A bundle's bytes, as a Builder holds them."""

    manifest: bytes
    artifacts: Mapping[str, bytes]

    @classmethod
    def of(cls, scope: Scope, kind: EvidenceKind, schema_hash: bytes, artifacts: Mapping[str, bytes]) -> Self:
        listed = tuple(
            Artifact(artifact_id=name, content_hash=digest(artifacts[name]), size_bytes=len(artifacts[name]))
            for name in ARTIFACT_IDS[kind]
        )
        return cls(BundleManifest.of(scope, kind, schema_hash, listed).canonical(), artifacts)


def bundle_hash(manifest: bytes) -> bytes:
    return hash_payload("TRUEOPEN_EVIDENCE_BUNDLE_MANIFEST_V1", manifest)
