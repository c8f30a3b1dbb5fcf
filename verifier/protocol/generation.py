"""Generation parameters, and the rules for why a generation ended."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, Field

from verifier.protocol.framing import hash_payload
from verifier.protocol.layouts import Array
from verifier.protocol.records import U32, U64, Items, Named, PrefixedHash, Record

MAX_PARAMS_BYTES = 16_384
T = TypeVar("T", int, str)


def strictly_ascending(items: tuple[T, ...]) -> tuple[T, ...]:
    if any(first >= second for first, second in pairwise(items)):
        raise ValueError("must be strictly ascending")
    return items


Penalty = Annotated[int, Field(ge=-2000, le=2000)]
Positive = Annotated[U64, Field(gt=0)]


class FinishReason(Named):
    EOS_TOKEN = 1
    STOP_SEQUENCE = 2
    MAX_OUTPUT_TOKENS = 3
    MAX_OUTPUT_DURATION = 4
    USER_STOP = 5
    STOP_TOKEN = 6


class DecodingParams(Record):
    sampling_enabled: bool = False
    seed: U64 = 0
    temperature_milli: Annotated[int, Field(ge=0, le=2000)] = 0
    top_k: U32 = 0
    top_p_ppm: Annotated[int, Field(ge=1, le=1_000_000)] = 1_000_000
    presence_penalty_milli: Penalty = 0
    frequency_penalty_milli: Penalty = 0
    repetition_penalty_ppm: Annotated[int, Field(ge=100_000, le=2_000_000)] = 1_000_000
    stop_sequences: Annotated[Items[str], AfterValidator(strictly_ascending)] = ()
    stop_token_ids: Annotated[Items[U32], AfterValidator(strictly_ascending)] = ()


class GenerationParams(Record):
    generation_params_schema_version: Literal[1] = 1
    model_id: PrefixedHash
    profile_version: Positive
    task_type: Literal["TEXT_GENERATION", "CHAT"]
    max_output_tokens: Positive
    max_output_duration: Positive  # ms
    output_budget_bucket: Positive
    decoding_params: DecodingParams


def generation_params_digest(data: bytes) -> bytes:
    return hash_payload("TRUEOPEN_TASK_GENERATION_PARAMS_V1", data)


def finish_reason_fits(
    reason: FinishReason,
    generated: Sequence[int] | Array,
    max_output_tokens: int,
    stop_token_ids: Sequence[int],
    eos_token_ids: Sequence[int],
) -> bool:
    """The rules that a Worker applies to itself. The chain does not check them."""
    count = len(generated)
    last = generated[-1] if count else None
    return {
        FinishReason.EOS_TOKEN: last in eos_token_ids,
        FinishReason.STOP_SEQUENCE: count >= 1,
        FinishReason.MAX_OUTPUT_TOKENS: count == max_output_tokens,
        FinishReason.MAX_OUTPUT_DURATION: count < max_output_tokens,
        FinishReason.USER_STOP: True,
        FinishReason.STOP_TOKEN: last in stop_token_ids,
    }[reason]
