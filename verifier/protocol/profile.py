"""The locked Profile: the verification settings that a Task is bound to."""

import re

from verifier.errors import require
from verifier.protocol.addresses import address_bytes
from verifier.protocol.framing import flag, frame, hash_fields, repeated, u32, u64
from verifier.protocol.records import U32, U64, Hash, Items, Named, PrefixedHash, Record

MAX_TOP_K = 256
AGGREGATE_PROOF_VERSION = "PREFILL_METRIC_AGGREGATE_PROOF_V1"
JUDGMENT_VERSION = "PREFILL_GENERATED_TOKEN_METRICS_V1"
ENCODING_VERSION = "CANONICAL_OUTPUT_TEXT_V1"
REPO_ID = re.compile(r"[A-Za-z0-9._-]+/[A-Za-z0-9._-]+")


class EvidenceKind(Named):
    WORKER_VALUE_OPENING = 1
    VERIFIER_VALUE_OPENING = 2
    SETTLEMENT_ROOT_OPENING = 3
    WORKER_TOKEN_OPENING = 4
    WORKER_ANCHOR_OPENING = 5


class GenerationType(Named):
    DETERMINISTIC = 1
    SAMPLED = 2


class VerificationMode(Named):
    SINGLE_SAMPLE = 1


class TokenScope(Named):
    ALL_GENERATED_OUTPUT_TOKENS = 1


class NumericScale(Named):
    FP_1E6 = 1


class MetricSpec(Record):
    compare_logprob_diff: bool = False
    compare_rank_delta: bool = False
    compare_topk_jaccard: bool = False
    compare_union_js: bool = False
    compared_top_k: U32
    numeric_scale: NumericScale = NumericScale.FP_1E6

    def items(self) -> tuple[bytes, ...]:
        flags = self.compare_logprob_diff, self.compare_rank_delta, self.compare_topk_jaccard
        return *map(flag, flags), flag(self.compare_union_js), u32(self.compared_top_k)


class Thresholds(Record):
    """Counts, and bounds in millionths."""

    pass_min_finite_count: U32
    pass_max_missing_compared_count: U32
    pass_mean_abs_logprob_diff_max: U32
    pass_abs_logprob_diff_p95_max: U32
    pass_abs_logprob_diff_p99_max: U32
    pass_rank_delta_nonzero_rate_max: U32
    pass_topk_jaccard_mean_min: U32
    pass_union_js_p99_max: U32
    reject_mean_abs_logprob_diff_min: U32
    reject_abs_logprob_diff_p95_min: U32
    reject_abs_logprob_diff_p99_min: U32
    reject_rank_delta_nonzero_rate_min: U32
    reject_topk_jaccard_mean_max: U32
    reject_union_js_p99_min: U32


class BatchVerification(Record):
    enabled: bool = False
    min_sample_count: U32 = 0
    min_valid_sample_count: U32 = 0
    pass_min_sample_pass_ratio_bps: U32 = 0
    reject_min_sample_reject_ratio_bps: U32 = 0


class EvidenceRequirement(Record):
    evidence_kind: EvidenceKind
    commitment_schema_version: U32
    max_encoded_size_bytes: U64


class EvidenceSchema(Record):
    schema_version: U32
    required_infer_evidence: Items[EvidenceRequirement]


class VerificationProfile(Record):
    verification_profile_id: U32
    judgment_function_version: str
    verification_mode: VerificationMode
    token_scope: TokenScope
    include_generated_special_tokens: bool
    include_prompt_tokens: bool
    include_padding_tokens: bool
    require_output_token_ids: bool
    require_finish_reason: bool
    metrics: MetricSpec
    canonical_encoding_version: str
    evidence_schema_hash: PrefixedHash
    metric_aggregate_proof_version: str
    evidence_schema: EvidenceSchema


class Profile(Record):
    """The fields of the chain's ProfileState that verification reads, under the chain's names."""

    model_id: Hash
    profile_version: U32
    manifest_hash: Hash
    tokenizer_hash: Hash
    schema_hash: Hash
    required_top_k: U32
    generation_type: GenerationType
    verification_profile: VerificationProfile
    verification_thresholds: Thresholds
    batch_verification: BatchVerification

    @property
    def metrics(self) -> MetricSpec:
        return self.verification_profile.metrics

    @property
    def evidence_schema_hash(self) -> bytes:
        return self.verification_profile.evidence_schema_hash

    @property
    def uses_anchors(self) -> bool:
        """Its Tasks draw an audit panel, not logprob Verifiers. A hand would win a duty that we cannot do."""
        required = self.verification_profile.evidence_schema.required_infer_evidence
        return any(item.evidence_kind == EvidenceKind.WORKER_ANCHOR_OPENING for item in required)

    def max_encoded_size(self, kind: EvidenceKind) -> int:
        required = self.verification_profile.evidence_schema.required_infer_evidence
        return next(item.max_encoded_size_bytes for item in required if item.evidence_kind == kind)


def derive_model_id(chain_id: str, provider: str, repo_id: str, proposer: str) -> bytes:
    if provider != "HUGGINGFACE":
        raise ValueError("the provider must be HUGGINGFACE")
    if not REPO_ID.fullmatch(repo_id) or len(repo_id) > 255:
        raise ValueError(f"{repo_id!r} is not a repository name of the form owner/name")
    items = chain_id.encode(), provider.encode(), repo_id.encode(), address_bytes(proposer)
    return hash_fields("TRUEOPEN_MODEL_ID_V1", *items)


def derive_evidence_schema_hash(profile: Profile) -> bytes:
    settings, batch = profile.verification_profile, profile.batch_verification
    required = [
        frame(u32(item.evidence_kind), u32(item.commitment_schema_version), u64(item.max_encoded_size_bytes))
        for item in settings.evidence_schema.required_infer_evidence
    ]
    return hash_fields(
        "TRUEOPEN_EVIDENCE_SCHEMA_V1",
        u32(settings.evidence_schema.schema_version),
        profile.model_id,
        u32(profile.profile_version),
        profile.schema_hash,
        profile.tokenizer_hash,
        u32(profile.generation_type),
        u32(profile.required_top_k),
        frame(
            flag(batch.enabled),
            u32(batch.min_sample_count),
            u32(batch.min_valid_sample_count),
            u32(batch.pass_min_sample_pass_ratio_bps),
            u32(batch.reject_min_sample_reject_ratio_bps),
        ),
        u32(settings.verification_profile_id),
        settings.judgment_function_version.encode(),
        settings.canonical_encoding_version.encode(),
        settings.metric_aggregate_proof_version.encode(),
        u32(settings.verification_mode),
        u32(settings.token_scope),
        flag(settings.include_generated_special_tokens),
        flag(settings.include_prompt_tokens),
        flag(settings.include_padding_tokens),
        flag(settings.require_output_token_ids),
        flag(settings.require_finish_reason),
        frame(*settings.metrics.items(), u32(settings.metrics.numeric_scale)),
        u32(len(required)),
        repeated(required),
    )


def require_supported(profile: Profile) -> None:
    """Refuse a Profile that contradicts itself, or asks for another way of verifying than V3's."""
    settings, top_k = profile.verification_profile, profile.required_top_k
    require(
        derive_evidence_schema_hash(profile) == profile.evidence_schema_hash,
        "evidence-schema",
        "the Profile's settings do not hash to its evidence_schema_hash",
    )
    require(not profile.uses_anchors, "evidence-types", "the Profile is audited by anchors, not by logprobs")
    required = settings.evidence_schema.required_infer_evidence
    require(
        [(item.evidence_kind, item.commitment_schema_version) for item in required]
        == [(EvidenceKind.WORKER_VALUE_OPENING, 3), (EvidenceKind.WORKER_TOKEN_OPENING, 1)],
        "evidence-types",
        "the Profile must require exactly WORKER_VALUE_OPENING v3 and WORKER_TOKEN_OPENING v1",
    )
    extra_tokens = settings.include_prompt_tokens or settings.include_padding_tokens
    for holds, reason in (
        (1 <= top_k <= MAX_TOP_K, f"required_top_k is {top_k}, outside 1..{MAX_TOP_K}"),
        (settings.metrics.compared_top_k == top_k, "compared_top_k differs from required_top_k"),
        (not profile.batch_verification.enabled, "batch verification is enabled"),
        (settings.include_generated_special_tokens, "generated special tokens are left out"),
        (not extra_tokens, "prompt or padding tokens are included"),
        (settings.judgment_function_version == JUDGMENT_VERSION, "the judgment function is unknown"),
        (settings.canonical_encoding_version == ENCODING_VERSION, "the output encoding is unknown"),
        (settings.metric_aggregate_proof_version == AGGREGATE_PROOF_VERSION, "the proof version is unknown"),
    ):
        require(holds, "profile-support", reason)
