"""The rows that a receipt answers alone.

Each takes the earlier links of the chain as the receipt states them, so that a failure points at the
link that broke. A row that recomputes a field has that field's name as its id.
"""

from dataclasses import replace

from verifier.audit.evidence import Exhibit
from verifier.audit.rows import NotApplicable, Rows, expect, expect_equal, expect_fields
from verifier.protocol.addresses import address_bytes
from verifier.protocol.bundles import bundle_hash
from verifier.protocol.comparison import require_same_tokens
from verifier.protocol.framing import ZERO32, digest
from verifier.protocol.judgment import judge, require_judgeable
from verifier.protocol.messages import ResultReceipt, VerifyCommit, result_commitment
from verifier.protocol.metric_tree import metric_leaf_hashes, metric_root
from verifier.protocol.profile import require_supported
from verifier.protocol.summary import summarize
from verifier.protocol.values import verifier_value_root
from verifier.protocol.worker import value_commitment
from verifier.protocol.worker_values import worker_value_root
from verifier.task.checks import VALUES
from verifier.task.receipt import Receipt, Signatures

STATED: Rows[Exhibit] = Rows()  # need receipt.json only
FROM_VALUES: Rows[Exhibit] = Rows()
_TASK_NAMES = "chain_id", "task_id", "task_hash", "verify_round"


@FROM_VALUES.add("values", "The Verifier has one legal value for each generated token")
def _values(exhibit: Exhibit) -> str:
    return f"{len(exhibit.ours):,} positions at K = {exhibit.ours.top_k}"


@FROM_VALUES.add("verifier_value_root", "The Verifier's values hash to its value root")
def _value_root(exhibit: Exhibit) -> None:
    root = verifier_value_root(exhibit.scope, exhibit.ours)
    expect_equal("verifier_value_root", exhibit.receipt.verifier_value_root, root)


def expect_worker_root(exhibit: Exhibit, root: bytes) -> None:
    exhibit.require_coherent()
    facts = exhibit.receipt.task
    committed = facts.commitment(VALUES)
    # The size is in the preimage, so a wrong one fails too.
    opened = value_commitment(
        facts.worker_scope(), facts.evidence_schema_hash, root, committed.encoded_size_bytes
    )
    expect_equal("the Worker's value commitment", committed.evidence_hash_or_root, opened)


@FROM_VALUES.add("worker_values", "The Worker's values open its value commitment")
def _worker_values(exhibit: Exhibit) -> None:
    expect_worker_root(exhibit, worker_value_root(exhibit.receipt.task.worker_scope(), exhibit.worker))
    require_same_tokens(exhibit.worker, exhibit.ours.token_ids)


@FROM_VALUES.add("metric_root", "Comparing the two sides gives the metric root")
def _metric_root(exhibit: Exhibit) -> str | None:
    leaves = metric_leaf_hashes(exhibit.binding, exhibit.comparison, exhibit.receipt.verifier_value_root)
    expect_equal("metric_root", exhibit.receipt.metric_root, metric_root(leaves))
    if (exhibit.comparison.abs_diff_fp != replace(exhibit.comparison, saturated=False).abs_diff_fp).any():
        return "a difference is capped at 2^63 - 1, as in every receipt of version 1"
    return None if exhibit.receipt.uncompared is None else "every position is missing"


@FROM_VALUES.add("summary", "The metric leaves add up to the summary")
def _summary(exhibit: Exhibit) -> None:
    receipt = exhibit.receipt
    expect_equal("summary", receipt.summary, summarize(exhibit.comparison, receipt.profile.metrics))


@STATED.add("task", "The receipt and its Task facts name one Task of this Profile")
def _task(exhibit: Exhibit) -> None:
    facts = exhibit.receipt.task
    expect_fields(exhibit.receipt, {name: getattr(facts, name) for name in _TASK_NAMES}, "its Task has")
    exhibit.require_coherent()


@STATED.add("profile", "The Profile's settings hash to its evidence schema, and can be judged")
def _profile(exhibit: Exhibit) -> None:
    profile = exhibit.receipt.profile
    require_supported(profile)
    require_judgeable(profile.metrics, profile.verification_thresholds)


@STATED.add("thresholds", "The thresholds are those of the Profile's manifest")
def _thresholds(exhibit: Exhibit) -> None:
    stated, model = exhibit.receipt.profile.verification_thresholds, exhibit.model
    # A Profile that the auditor names is trusted. Of any other, only what its manifest hash covers.
    known = (model.profile if exhibit.sources.profile else model.manifest).verification_thresholds
    if stated != known and exhibit.sources.chain:
        raise NotApplicable("the manifest's copy differs, and the chain's wins: see chain_profile")
    expect_equal("verification_thresholds", stated, known, "the manifest has")


@STATED.add("model", "The model, revision and weight digest are those of the manifest")
def _model(exhibit: Exhibit) -> None:
    receipt, manifest, source = exhibit.receipt, exhibit.model.manifest, "the manifest has"
    expect_equal("tokenizer_hash", receipt.profile.tokenizer_hash, manifest.artifacts.tokenizer_hash, source)
    identity = {
        "repo_id": manifest.source.repo_id,
        "revision": manifest.source.revision,
        "weight_digest": manifest.artifacts.model_weight_digest,
    }
    expect_fields(receipt.model, identity, source, "model.")


@STATED.add("commit_hash", "The value root and the salt open the commitment")
def _commit_hash(exhibit: Exhibit) -> None:
    receipt = exhibit.receipt
    expect(receipt.salt != ZERO32, "the salt is zero")
    opened = result_commitment(exhibit.scope, receipt.verifier_value_root, receipt.salt)
    expect_equal("commit_hash", receipt.commit_hash, opened, "the salt and value root give")


@STATED.add("aggregate_proof_hash", "The aggregate proof binds the metric root to the summary")
def _aggregate_proof(exhibit: Exhibit) -> None:
    proof = exhibit.bundle.artifacts["aggregate_proof"]
    expect_equal("aggregate_proof_hash", exhibit.receipt.aggregate_proof_hash, digest(proof))


@STATED.add("bundle_hash", "The evidence bundle lists that proof")
def _bundle(exhibit: Exhibit) -> None:
    expect_equal("bundle_hash", exhibit.receipt.bundle_hash, bundle_hash(exhibit.bundle.manifest))


@STATED.add("verdict", "The chain's rule gives this verdict from the summary and the thresholds")
def _verdict(exhibit: Exhibit) -> None:
    receipt, profile = exhibit.receipt, exhibit.receipt.profile
    verdict = judge(receipt.summary, profile.metrics, profile.verification_thresholds)
    expect_equal("verdict", receipt.verdict, verdict)
    is_consistent = receipt.uncompared is None or not receipt.summary.finite_count
    expect(
        is_consistent, "the receipt says that nothing was compared, but its summary counts compared tokens"
    )


def signatures_of(receipt: Receipt) -> Signatures:
    """Only the placeholder Verifier, whose address is zero, goes without."""
    is_nobody = not any(address_bytes(receipt.verifier_address))
    expect_equal("placeholder", receipt.placeholder, is_nobody, "verifier_address says")
    if receipt.signatures:
        return receipt.signatures
    expect(receipt.placeholder, "a duty's receipt has no signatures")
    raise NotApplicable("made offline by a placeholder Verifier, which signs and sends nothing")


def key_field(signatures: Signatures, message: str) -> str:
    """Which of the stated keys signed the commit, or the reveal."""
    return (
        "commit_public_key" if message == "commit" and signatures.commit_public_key else "service_public_key"
    )


def _expect_signed(receipt: Receipt, name: str, contents: dict[str, object]) -> None:
    signatures = signatures_of(receipt)
    message: VerifyCommit | ResultReceipt = getattr(signatures, name)
    duty = {name: getattr(receipt, name) for name in ("chain_id", "task_id", "verify_round")}
    expected = duty | {"verifier_operator_address": receipt.verifier_address} | contents
    expect_fields(message, expected, "the receipt gives", f"signatures.{name}.")
    key = key_field(signatures, name)
    expect(
        message.is_signed_by(getattr(signatures, key)), f"signatures.{name} is not signed by signatures.{key}"
    )


@STATED.add("commit_signature", "The service key signed this commitment")
def _commit_signature(exhibit: Exhibit) -> None:
    _expect_signed(exhibit.receipt, "commit", {"commit_hash": exhibit.receipt.commit_hash})


def revealed_fields(exhibit: Exhibit) -> dict[str, object]:
    """What the reveal, and so the chain's record of it, must hold."""
    receipt = exhibit.receipt
    return {
        "verifier_value_root": receipt.verifier_value_root,
        "salt": receipt.salt,
        "metric_root": receipt.metric_root,
        "metric_summary": receipt.summary,
        "metric_leaf_count": receipt.summary.leaf_count,
        "aggregate_proof_hash": receipt.aggregate_proof_hash,
        "verifier_evidence_bundle_hash": receipt.bundle_hash,
        "verifier_evidence_manifest_size_bytes": len(exhibit.bundle.manifest),
    }


@STATED.add("reveal_signature", "The service key signed this result")
def _reveal_signature(exhibit: Exhibit) -> None:
    signatures_of(exhibit.receipt)
    params = {"generation_params_digest": exhibit.receipt.task.generation_params_digest}
    _expect_signed(exhibit.receipt, "reveal", revealed_fields(exhibit) | params)
