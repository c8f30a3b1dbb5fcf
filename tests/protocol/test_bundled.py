from dataclasses import replace

import pytest

from support.shared import shared_path
from verifier.errors import InvalidEvidence
from verifier.models.folder import role_of
from verifier.models.profiles import ModelProfile, bundled_names, find_bundled, load_profile
from verifier.protocol.profile import (
    EvidenceKind,
    EvidenceRequirement,
    Profile,
    derive_evidence_schema_hash,
    derive_model_id,
)

SEED = load_profile("qwen3.8-27b-fp8").profile


def test_the_27b_is_the_genesis_seeds():
    proposer = "trueopen1j5me037hs26kmqz7xy6s5f0y224trsphlqjfd2"
    assert SEED.model_id == derive_model_id(
        "trueopen-testnet-1", "HUGGINGFACE", "Qwen/Qwen3.8-27B-FP8", proposer
    )
    assert SEED.manifest_hash.hex() == "8c35c84d9d043464d298a48d8a5cb3fb396a651646a52a31393d045214e2cfd6"
    assert (
        SEED.evidence_schema_hash.hex() == "9ebf160ba772da59c95af1d5df04bc900b1941d58c2b3c2a86312b5511bf0e55"
    )


@pytest.mark.parametrize("name", bundled_names())
def test_a_bundled_profile_is_the_one_that_its_manifest_describes(name):
    model = load_profile(name)
    assert ModelProfile.from_manifest(model.manifest_bytes).profile == model.profile
    assert all(role_of(file.path) == file.role for file in model.manifest.artifacts.files)


def test_every_manifest_of_the_registry_is_bundled():
    published = {path.read_bytes() for path in shared_path("protocol/registry").glob("*.json")}
    assert published == {
        load_profile(name).manifest_bytes for name in set(bundled_names()) - {"smollm2-135m"}
    }


def test_a_bundled_manifest_serves_the_chains_own_settings_when_its_hash_is_the_chains():
    on_chain = SEED.replace(
        verification_thresholds=SEED.verification_thresholds.replace(pass_min_finite_count=9)
    )
    served = replace(find_bundled(on_chain.manifest_hash), profile=on_chain)
    assert (served.profile, served.name) == (on_chain, "Qwen/Qwen3.8-27B-FP8")
    assert find_bundled(bytes(32)) is None


def test_an_anchor_profile_parses_and_is_not_served():
    document = SEED.model_dump(mode="json")
    anchors = EvidenceRequirement(
        evidence_kind="EVIDENCE_KIND_WORKER_ANCHOR_OPENING",
        commitment_schema_version=1,
        max_encoded_size_bytes=9,
    )
    document["verification_profile"]["evidence_schema"]["required_infer_evidence"].append(anchors)
    document["verification_profile"]["evidence_schema_hash"] = derive_evidence_schema_hash(
        Profile(**document)
    )
    anchored = Profile(**document)
    assert (anchored.uses_anchors, SEED.uses_anchors) == (True, False)
    assert anchored.max_encoded_size(EvidenceKind.WORKER_ANCHOR_OPENING) == 9
    with pytest.raises(InvalidEvidence, match="anchors"):
        replace(find_bundled(anchored.manifest_hash), profile=anchored)
