"""Commit to a generation as the reference Worker does."""

import secrets
from dataclasses import dataclass, field

from numpy.typing import ArrayLike

from verifier.models.build import LOCAL_CHAIN_ID
from verifier.protocol.bundles import Bundle
from verifier.protocol.facts import TaskFacts
from verifier.protocol.framing import digest, hash_fields
from verifier.protocol.generation import (
    DecodingParams,
    FinishReason,
    GenerationParams,
    generation_params_digest,
)
from verifier.protocol.profile import Profile
from verifier.protocol.signatures import SigningKey
from verifier.protocol.values import Scope, Values
from verifier.protocol.worker import (
    EvidenceCommitment,
    InferReceipt,
    TokenOpening,
    derive_task_id,
    encode_token_ids,
    generated_token_ids_hash,
    input_token_ids_hash,
    output_hash,
    split_chunks,
    value_commitment,
)
from verifier.protocol.worker_values import encode_worker_values, worker_value_root
from verifier.task.checks import TOKENS, VALUES
from verifier.task.data import Output, TaskData

_CHUNK_BYTES = 256


@dataclass(frozen=True, repr=False)
class Generation:
    """What a Worker was asked, and what it says that it did."""

    input: bytes  # OpenAI-shaped JSON with `messages`, or a raw prompt
    prompt_ids: ArrayLike
    generated_ids: ArrayLike
    values: Values
    output: bytes
    finish_reason: FinishReason
    max_output_tokens: int
    decoding: DecodingParams = field(default_factory=DecodingParams)
    is_chat: bool = True


@dataclass(frozen=True)
class Worker:
    address: str = field(default_factory=lambda: SigningKey().address)
    service_key: SigningKey = field(default_factory=SigningKey)


def commit_task(
    generation: Generation,
    profile: Profile,
    worker: Worker | None = None,
    *,
    chain_id: str = LOCAL_CHAIN_ID,
    session_id: bytes | None = None,
    order_sequence: int = 0,
    values_artifact: bytes | None = None,
) -> TaskData:
    """`values_artifact` replaces the encoded values, for a Worker that commits to malformed bytes."""
    worker, session_id = worker or Worker(), session_id or secrets.token_bytes(32)
    params = GenerationParams(
        model_id=profile.model_id,
        profile_version=profile.profile_version,
        task_type="CHAT" if generation.is_chat else "TEXT_GENERATION",
        max_output_tokens=generation.max_output_tokens,
        max_output_duration=600_000,
        output_budget_bucket=1,
        decoding_params=generation.decoding,
    ).canonical()
    task_id, input_hash = derive_task_id(session_id, order_sequence), digest(generation.input)
    # The chain derives this from the whole order. A Verifier only ever copies it.
    task_hash = hash_fields("DEVNET_TASK", task_id, input_hash, params)
    scope = Scope(
        chain_id=chain_id, task_id=task_id, task_hash=task_hash, verify_round=1, operator=worker.address
    )
    schema_hash, size = profile.evidence_schema_hash, len(generation.output)
    lengths = tuple(min(_CHUNK_BYTES, size - start) for start in range(0, size, _CHUNK_BYTES)) or (0,)
    prompt, generated = encode_token_ids(generation.prompt_ids), encode_token_ids(generation.generated_ids)
    opening = TokenOpening(
        scope=scope,
        generation_params_digest=generation_params_digest(params),
        evidence_schema_hash=schema_hash,
        output_hash=output_hash(split_chunks(generation.output, lengths)),
        output_size_bytes=size,
        output_leaf_count=len(lengths),
        generated_token_count=len(generated) // 4 - 1,
        input_token_ids_hash=input_token_ids_hash(prompt),
        generated_token_ids_hash=generated_token_ids_hash(generated),
        input_token_ids_size_bytes=len(prompt),
        generated_token_ids_size_bytes=len(generated),
    )
    values = encode_worker_values(scope, generation.values) if values_artifact is None else values_artifact
    commitments = (
        (
            VALUES,
            value_commitment(scope, schema_hash, worker_value_root(scope, generation.values), len(values)),
            len(values),
        ),
        (TOKENS, opening.commitment(generation.finish_reason), len(prompt) + len(generated)),
    )
    receipt = InferReceipt(
        chain_id=chain_id,
        task_id=task_id,
        task_hash=task_hash,
        worker_operator_address=worker.address,
        service_authorization_nonce=1,
        generation_params_digest=opening.generation_params_digest,
        output_hash=opening.output_hash,
        output_size_bytes=size,
        required_evidence_commitments=tuple(
            EvidenceCommitment(
                evidence_kind=kind, evidence_hash_or_root=commitment, encoded_size_bytes=length
            )
            for kind, commitment, length in commitments
        ),
        expiry_height=2**32,
        generated_token_count=opening.generated_token_count,
        output_leaf_count=len(lengths),
        dispatch_ticket_hash=hash_fields("DEVNET_TICKET", task_hash),
    ).signed_with(worker.service_key)
    facts = TaskFacts(
        **{name: value for name, value in receipt if name in TaskFacts.model_fields},
        verify_round=1,
        session_id=session_id,
        order_sequence=order_sequence,
        input_hash=input_hash,
        model_id=profile.model_id,
        profile_version=profile.profile_version,
        worker_address=worker.address,
        profile_execution_snapshot_hash=hash_fields("DEVNET_PROFILE", profile.canonical()),
        evidence_schema_hash=schema_hash,
        infer_receipt_hash=receipt.signing_digest(),
    )
    token_artifacts = {
        "generated_token_ids": generated,
        "generation_params": params,
        "input_token_ids": prompt,
    }
    return TaskData(
        facts=facts,
        input=generation.input,
        output=Output(generation.output, lengths, receipt),
        tokens=Bundle.of(scope, TOKENS, schema_hash, token_artifacts),
        values=Bundle.of(scope, VALUES, schema_hash, {"worker_values": values}),
        worker_public_key=worker.service_key.public_key,
    )
