"""From both sides' values to the result that a Verifier reveals."""

from dataclasses import dataclass

from verifier.protocol.bundles import Bundle, bundle_hash
from verifier.protocol.comparison import Comparison, compare
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import digest
from verifier.protocol.judgment import Verdict, judge
from verifier.protocol.messages import ResultReceipt
from verifier.protocol.metric_tree import Binding, aggregate_proof, metric_leaf_hashes, metric_root
from verifier.protocol.profile import EvidenceKind, Profile
from verifier.protocol.summary import MetricSummary, summarize
from verifier.protocol.values import Scope, Values


@dataclass(frozen=True)
class Result:
    scope: Scope
    generation_params_digest: bytes
    value_root: bytes
    comparison: Comparison
    metric_root: bytes
    summary: MetricSummary
    bundle: Bundle
    verdict: Verdict

    @property
    def aggregate_proof_hash(self) -> bytes:
        return digest(self.bundle.artifacts["aggregate_proof"])

    def reveal(self, salt: bytes, nonce: int, expiry_height: int) -> ResultReceipt:
        """The message, still unsigned."""
        return ResultReceipt(
            chain_id=self.scope.chain_id,
            task_id=self.scope.task_id,
            verify_round=self.scope.verify_round,
            verifier_operator_address=self.scope.operator,
            service_authorization_nonce=nonce,
            expiry_height=expiry_height,
            generation_params_digest=self.generation_params_digest,
            metric_root=self.metric_root,
            metric_summary=self.summary,
            aggregate_proof_hash=self.aggregate_proof_hash,
            verifier_evidence_bundle_hash=bundle_hash(self.bundle.manifest),
            verifier_evidence_manifest_size_bytes=len(self.bundle.manifest),
            salt=salt,
            verifier_value_root=self.value_root,
            metric_leaf_count=self.summary.leaf_count,
        )


def verifier_bundle(
    facts: TaskFacts, profile: Profile, operator: str, root: bytes, summary: MetricSummary
) -> Bundle:
    """The aggregate proof over a metric root and its summary, with the manifest that lists it."""
    proof = aggregate_proof(
        Binding.of(facts, profile), profile.metrics, root, summary.leaf_count, summary.hash()
    )
    kind = EvidenceKind.VERIFIER_VALUE_OPENING
    return Bundle.of(
        facts.verifier_scope(operator), kind, profile.evidence_schema_hash, {"aggregate_proof": proof}
    )


def build_result(
    facts: TaskFacts, profile: Profile, operator: str, ours: Values, value_root: bytes, worker: Values | None
) -> Result:
    """`value_root` is the root of `ours`, which was computed for the commit.

    `worker` is None for the last resort, when the Task's own fault leaves nothing to compare. Every
    position is then missing, which is true and cannot be faulted, but which the chain reads as REJECT.
    """
    comparison = compare(worker, ours, profile.metrics)
    root = metric_root(metric_leaf_hashes(Binding.of(facts, profile), comparison, value_root))
    summary = summarize(comparison, profile.metrics)
    return Result(
        scope=facts.verifier_scope(operator),
        generation_params_digest=facts.generation_params_digest,
        value_root=value_root,
        comparison=comparison,
        metric_root=root,
        summary=summary,
        bundle=verifier_bundle(facts, profile, operator, root, summary),
        verdict=judge(summary, profile.metrics, profile.verification_thresholds),
    )
