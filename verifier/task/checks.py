"""Everything that is checked before the model runs, one object at a time.

Each function raises InvalidEvidence with a stable check id. docs/tasks.md lists them.
"""

from collections.abc import Sequence

from verifier.errors import require
from verifier.protocol.bundles import ARTIFACT_IDS, MAX_MANIFEST_BYTES, Bundle, BundleManifest
from verifier.protocol.comparison import require_same_tokens
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import digest
from verifier.protocol.generation import (
    MAX_PARAMS_BYTES,
    FinishReason,
    GenerationParams,
    generation_params_digest,
)
from verifier.protocol.layouts import Array
from verifier.protocol.profile import EvidenceKind, Profile
from verifier.protocol.values import Values
from verifier.protocol.worker import (
    InferReceipt,
    TokenOpening,
    decode_token_ids,
    derive_task_id,
    generated_token_ids_hash,
    input_token_ids_hash,
    output_hash,
    split_chunks,
    value_commitment,
)
from verifier.protocol.worker_values import decode_worker_values, worker_value_root
from verifier.task.data import Output, TaskData, Tokens

TOKENS, VALUES = EvidenceKind.WORKER_TOKEN_OPENING, EvidenceKind.WORKER_VALUE_OPENING
MAX_INPUT_BYTES = MAX_OUTPUT_BYTES = 64 << 20
MAX_OUTPUT_CHUNKS = 1 << 20


def check_facts(facts: TaskFacts, profile: Profile) -> None:
    """The Task is one of this Profile's, and its committed sizes are within bounds."""
    derived = derive_task_id(facts.session_id, facts.order_sequence)
    require(
        derived == facts.task_id, "task-id", "task_id does not derive from the session and order sequence"
    )
    require(facts.verify_round in (1, 2), "round", f"there is no verification round {facts.verify_round}")
    require(
        facts.model_id == profile.model_id,
        "profile-model",
        "the Task is for another model than the Profile's",
    )
    require(
        facts.profile_version == profile.profile_version,
        "profile-version",
        f"the Task is locked to Profile version {facts.profile_version}, not {profile.profile_version}",
    )
    require(
        facts.evidence_schema_hash == profile.evidence_schema_hash,
        "evidence-schema",
        "the Task's evidence_schema_hash is not the Profile's",
    )
    kinds = [item.evidence_kind for item in facts.required_evidence_commitments]
    require(kinds == [VALUES, TOKENS], "evidence-types", "the receipt must commit to values, then tokens")
    for name, size, limit in (
        ("the output's size", facts.output_size_bytes, MAX_OUTPUT_BYTES),
        ("the output's chunk count", facts.output_leaf_count, MAX_OUTPUT_CHUNKS),
        *(
            (kind.name, facts.commitment(kind).encoded_size_bytes, profile.max_encoded_size(kind))
            for kind in kinds
        ),
    ):
        require(size <= limit, "size-limit", f"{name} is {size:,}; the limit is {limit:,}")


def check_input(facts: TaskFacts, data: bytes) -> None:
    require(
        digest(data) == facts.input_hash, "input-hash", "the input does not hash to the Task's input_hash"
    )


def check_infer_receipt(facts: TaskFacts, receipt: InferReceipt, public_key: bytes | None = None) -> None:
    is_accepted = receipt.signing_digest() == facts.infer_receipt_hash
    require(is_accepted, "infer-receipt", "the Worker's receipt is not the one that the chain accepted")
    stated = dict(receipt) | {"worker_address": receipt.worker_operator_address}
    for name, fact in facts:
        agrees = fact is None or stated.get(name, fact) == fact
        require(agrees, "infer-receipt", f"the receipt's {name} is not the Task's")
    is_signed = public_key is None or receipt.is_signed_by(public_key)
    require(is_signed, "worker-signature", "the receipt is not signed by the Worker's service key")


def check_output(facts: TaskFacts, output: Output) -> None:
    size, lengths = len(output.data), output.chunk_lengths
    expected = facts.output_size_bytes
    require(
        size == expected, "output-size", f"the output has {size:,} bytes, but {expected:,} were committed"
    )
    require(
        lengths and len(lengths) == facts.output_leaf_count and sum(lengths) == size,
        "output-chunks",
        f"{len(lengths):,} chunk lengths do not split the output into its {facts.output_leaf_count:,} chunks",
    )
    root = output_hash(split_chunks(output.data, lengths))
    require(
        root == facts.output_hash, "output-hash", "the output's MMR root is not the committed output_hash"
    )


def check_manifest(facts: TaskFacts, profile: Profile, kind: EvidenceKind, data: bytes) -> BundleManifest:
    """After this, the sizes that it lists are safe to download."""
    check = "token-manifest" if kind == TOKENS else "value-manifest"
    require(
        len(data) <= MAX_MANIFEST_BYTES, check, f"{len(data):,} bytes; the limit is {MAX_MANIFEST_BYTES:,}"
    )
    manifest = BundleManifest.from_canonical(data, check)
    expected = BundleManifest.of(facts.worker_scope(), kind, profile.evidence_schema_hash, manifest.artifacts)
    for name, value in expected:
        require(getattr(manifest, name) == value, check, f"its {name} is not that of this Task's bundle")
    names = tuple(artifact.artifact_id for artifact in manifest.artifacts)
    require(names == ARTIFACT_IDS[kind], check, f"it must list exactly {', '.join(ARTIFACT_IDS[kind])}")
    sizes = {artifact.artifact_id: artifact.size_bytes for artifact in manifest.artifacts}
    params_size = sizes.pop("generation_params", 1)  # outside the committed size
    require(1 <= params_size <= MAX_PARAMS_BYTES, check, f"generation_params is {params_size:,} bytes long")
    total, committed = sum(sizes.values()), facts.commitment(kind).encoded_size_bytes
    require(total == committed, check, f"it lists {total:,} bytes, but {committed:,} were committed")
    return manifest


def _check_bundle(facts: TaskFacts, profile: Profile, kind: EvidenceKind, bundle: Bundle) -> None:
    for artifact in check_manifest(facts, profile, kind, bundle.manifest).artifacts:
        name, data = artifact.artifact_id, bundle.artifacts[artifact.artifact_id]
        size = artifact.size_bytes
        require(len(data) == size, "artifact-size", f"{name} has {len(data):,} bytes, not {size:,}")
        require(
            digest(data) == artifact.content_hash, "artifact-hash", f"{name} does not have its listed hash"
        )


def _open_params(facts: TaskFacts, data: bytes) -> GenerationParams:
    check = "generation-params"
    is_ordered = generation_params_digest(data) == facts.generation_params_digest
    require(is_ordered, check, "they do not hash to the Task's generation_params_digest")
    params = GenerationParams.from_canonical(data, check)
    is_ours = (params.model_id, params.profile_version) == (facts.model_id, facts.profile_version)
    require(is_ours, check, "they name another model or Profile version than the Task's")
    return params


def open_tokens(facts: TaskFacts, profile: Profile, bundle: Bundle) -> Tokens:
    _check_bundle(facts, profile, TOKENS, bundle)
    params = _open_params(facts, bundle.artifacts["generation_params"])
    prompt_data, generated_data = bundle.artifacts["input_token_ids"], bundle.artifacts["generated_token_ids"]
    prompt = decode_token_ids(prompt_data, "input_token_ids")
    generated = decode_token_ids(generated_data, "generated_token_ids")
    count, committed = len(generated), facts.generated_token_count
    require(
        count == committed, "token-count", f"{count:,} generated tokens, but {committed:,} were committed"
    )
    opening = TokenOpening(
        scope=facts.worker_scope(),
        generation_params_digest=facts.generation_params_digest,
        evidence_schema_hash=facts.evidence_schema_hash,
        output_hash=facts.output_hash,
        output_size_bytes=facts.output_size_bytes,
        output_leaf_count=facts.output_leaf_count,
        generated_token_count=count,
        input_token_ids_hash=input_token_ids_hash(prompt_data),
        generated_token_ids_hash=generated_token_ids_hash(generated_data),
        input_token_ids_size_bytes=len(prompt_data),
        generated_token_ids_size_bytes=len(generated_data),
    )
    # The finish reason is committed but stated nowhere, so each is tried.
    commitment = facts.commitment(TOKENS).evidence_hash_or_root
    reasons = [reason for reason in FinishReason if opening.commitment(reason) == commitment]
    require(reasons, "token-commitment", "the token ids do not open the Worker's token commitment")
    limit = params.max_output_tokens
    require(count <= limit, "token-count", f"{count:,} generated tokens, but the order allows {limit:,}")
    return Tokens(prompt, generated, params, reasons[0])


def open_values(facts: TaskFacts, profile: Profile, bundle: Bundle, tokens: Tokens) -> Values:
    _check_bundle(facts, profile, VALUES, bundle)
    scope, data = facts.worker_scope(), bundle.artifacts["worker_values"]
    values = decode_worker_values(scope, data, len(tokens.generated), profile.required_top_k)
    opened = value_commitment(scope, facts.evidence_schema_hash, worker_value_root(scope, values), len(data))
    is_committed = opened == facts.commitment(VALUES).evidence_hash_or_root
    require(is_committed, "value-commitment", "the values do not open the Worker's value commitment")
    require_same_tokens(values, tokens.generated)
    # With no prompt we have no value at position 0, and a result needs one position that both sides have.
    is_comparable = len(tokens.prompt) or values.finite[1:].any() or not values.finite.any()
    require(
        is_comparable, "values-comparable", "the prompt is empty, and only the first position has a value"
    )
    return values


def check_scorable(prompt: Array, generated: Array, vocab_size: int, context_length: int) -> None:
    for name, ids in (("input", prompt), ("generated", generated)):
        outside = (ids >= vocab_size).nonzero()[0]
        require(not len(outside), "vocabulary", f"{name} ids at {outside[:3]} are not below {vocab_size:,}")
    length = len(prompt) + len(generated)
    require(
        length <= context_length, "context", f"{length:,} tokens exceed the context of {context_length:,}"
    )


def check_decode(output: Output, text: str, stop_strings: Sequence[str] = ()) -> None:
    """`text` is the decode of the generated ids. An output may end inside a character.

    A server cuts its text before the stop string that ended it, and keeps the ids that spell it.
    """
    delivered = output.data.decode(errors="replace")
    same = delivered == text or text.startswith(tuple(delivered + stop for stop in stop_strings if stop))
    require(same, "output-decode", "the output is not the decode of the generated tokens")


def open_task(task: TaskData, profile: Profile) -> tuple[Tokens, Values]:
    """Every check that needs no model files."""
    facts = task.facts
    check_facts(facts, profile)
    if task.output.receipt:
        check_infer_receipt(facts, task.output.receipt, task.worker_public_key)
    if task.input is not None:
        check_input(facts, task.input)
    check_output(facts, task.output)
    tokens = open_tokens(facts, profile, task.tokens)
    return tokens, open_values(facts, profile, task.values, tokens)
