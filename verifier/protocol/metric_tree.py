"""Metric leaves, their root, and the aggregate proof that binds the root to the summary."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from verifier.protocol.comparison import Comparison
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import frame, optional, u32
from verifier.protocol.layouts import (
    Array,
    Hashes,
    Layout,
    column,
    framed,
    hash_either,
    joined,
    leaf_preimage,
    rows_either,
)
from verifier.protocol.profile import AGGREGATE_PROOF_VERSION, MetricSpec, Profile
from verifier.protocol.trees import merkle_root

METRIC_LEAF = "TRUEOPEN_PREFILL_TOKEN_METRIC_LEAF_V3"
METRIC_ROOT = "TRUEOPEN_PREFILL_TOKEN_METRIC_ROOT_V3"


@dataclass(frozen=True)
class Binding:
    """The facts about the Task and its Profile that every metric leaf repeats."""

    chain_id: str
    task_id: bytes
    task_hash: bytes
    verify_round: int
    model_id: bytes
    profile_version: int
    judgment_function_version: str
    canonical_encoding_version: str
    evidence_schema_hash: bytes
    metric_aggregate_proof_version: str
    tokenizer_hash: bytes
    generation_params_digest: bytes
    required_top_k: int

    @classmethod
    def of(cls, facts: TaskFacts, profile: Profile) -> Self:
        settings = profile.verification_profile
        return cls(
            chain_id=facts.chain_id,
            task_id=facts.task_id,
            task_hash=facts.task_hash,
            verify_round=facts.verify_round,
            model_id=profile.model_id,
            profile_version=profile.profile_version,
            judgment_function_version=settings.judgment_function_version,
            canonical_encoding_version=settings.canonical_encoding_version,
            evidence_schema_hash=settings.evidence_schema_hash,
            metric_aggregate_proof_version=settings.metric_aggregate_proof_version,
            tokenizer_hash=profile.tokenizer_hash,
            generation_params_digest=facts.generation_params_digest,
            required_top_k=profile.required_top_k,
        )

    def profile_items(self) -> tuple[bytes, ...]:
        versions = self.judgment_function_version.encode(), self.canonical_encoding_version.encode()
        return self.model_id, u32(self.profile_version), *versions, self.evidence_schema_hash

    def leaf_items(self) -> tuple[bytes, ...]:
        return (
            self.chain_id.encode(),
            self.task_id,
            self.task_hash,
            u32(self.verify_round),
            *self.profile_items(),
            self.metric_aggregate_proof_version.encode(),
            self.tokenizer_hash,
            self.generation_params_digest,
        )


def _leaf_layout(binding: Binding, value_root: bytes, ratios: list[str]) -> Layout:
    return framed(
        *binding.leaf_items(),
        column("position", ">u4"),
        column("token_ids", ">u4"),
        u32(binding.required_top_k),
        column("worker_logprob_fp", ">i8"),
        column("verifier_logprob_fp", ">i8"),
        column("abs_diff_fp", ">u8"),
        column("worker_rank", ">u4"),
        column("verifier_rank", ">u4"),
        column("rank_delta", ">i8"),
        *(
            joined(b"\x01", framed(column(name, ">u4"))) if name in ratios else optional(None)
            for name in ("jaccard_fp", "union_js_fp")
        ),
        column("missing", "u1"),
        column("finite", "u1"),
        value_root,
    )


def _layouts(
    binding: Binding, leaves: Comparison, value_root: bytes, first_position: int
) -> tuple[Layout, Layout, dict[str, Array]]:
    """A finite leaf, the other kind, which has no ratios, and the columns that fill them."""
    columns = {name: array for name, array in vars(leaves).items() if isinstance(array, np.ndarray)}
    columns |= {
        "position": np.arange(first_position, first_position + len(leaves)),
        "abs_diff_fp": leaves.abs_diff_fp,
        "rank_delta": leaves.rank_delta,
    }
    return _leaf_layout(binding, value_root, list(columns)), _leaf_layout(binding, value_root, []), columns


def metric_leaves(binding: Binding, leaves: Comparison, value_root: bytes) -> list[bytes]:
    return rows_either(leaves.finite, *_layouts(binding, leaves, value_root, 0))


def metric_leaf_hashes(
    binding: Binding, leaves: Comparison, value_root: bytes, first_position: int = 0
) -> Hashes:
    finite, other, columns = _layouts(binding, leaves, value_root, first_position)
    return hash_either(
        leaves.finite, leaf_preimage(METRIC_LEAF, finite), leaf_preimage(METRIC_LEAF, other), columns
    )


def metric_root(leaf_hashes: Hashes) -> bytes:
    return merkle_root(METRIC_ROOT, leaf_hashes)


def aggregate_proof(
    binding: Binding, spec: MetricSpec, root: bytes, count: int, summary_hash: bytes
) -> bytes:
    return frame(
        AGGREGATE_PROOF_VERSION.encode(),
        binding.chain_id.encode(),
        binding.task_id,
        *binding.profile_items(),
        binding.tokenizer_hash,
        binding.generation_params_digest,
        u32(binding.required_top_k),
        *spec.items(),
        root,
        u32(count),
        summary_hash,
    )
