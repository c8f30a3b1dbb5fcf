"""Between a Worker's generation and a transcript. A saved one is committed as it stands."""

import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from verifier.devnet.commit import Generation
from verifier.errors import BadInput
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import DecodingParams
from verifier.protocol.records import explain
from verifier.protocol.values import Values
from verifier.task.transcripts.reading import read_lines
from verifier.task.transcripts.transcript import Settings, Transcript


def _decoding(settings: Settings) -> DecodingParams:
    if settings.temperature is None:
        raise BadInput("it lacks sampling.temperature")
    milli = round(1000 * settings.temperature)
    return DecodingParams(
        sampling_enabled=milli > 0,
        seed=(settings.seed or 0) % 2**64,
        temperature_milli=milli,
        top_k=max(settings.top_k, 0),
        top_p_ppm=round(1e6 * settings.top_p),
        presence_penalty_milli=round(1000 * settings.presence_penalty),
        frequency_penalty_milli=round(1000 * settings.frequency_penalty),
        repetition_penalty_ppm=round(1e6 * settings.repetition_penalty),
        stop_sequences=tuple(sorted(set(settings.stop))),
        stop_token_ids=tuple(sorted(set(settings.stop_token_ids))),
    )


def generation_of(transcript: Transcript, tokenizer: Tokenizer, top_k: int) -> Generation:
    generated, is_chat = transcript.generated_token_ids, transcript.messages is not None
    values = transcript.values(top_k) if generated else Values.all_missing([], top_k)
    if values is None or values.top_k < top_k:
        raise BadInput(
            f"a Worker commits to logprobs and the top {top_k} at every position, and it has fewer"
        )
    task_input = json.dumps(transcript.request()) if is_chat else transcript.prompt
    if not isinstance(task_input, str):
        raise BadInput("it has neither messages nor a prompt in text")
    if not (finish_reason := transcript.ending(tokenizer.eos_token_ids)):
        raise BadInput("its finish_reason is neither stop nor length")
    return Generation(
        input=task_input.encode(),
        prompt_ids=transcript.input_token_ids,
        generated_ids=generated,
        values=values,
        output=(tokenizer.output_text(generated) if transcript.text is None else transcript.text).encode(),
        finish_reason=finish_reason,
        max_output_tokens=transcript.sampling.max_tokens or max(len(generated), 1),
        decoding=_decoding(transcript.sampling),
        is_chat=is_chat,
    )


def transcript_of(generation: Generation) -> dict[str, Any]:
    """For a generation of the devnet's Worker, which applies no penalty and no stop string."""
    values, decoding = generation.values, generation.decoding
    return {
        **(json.loads(generation.input) if generation.is_chat else {"prompt": generation.input.decode()}),
        "sampling": {
            "temperature": decoding.temperature_milli / 1000,
            "top_k": decoding.top_k,
            "top_p": decoding.top_p_ppm / 1e6,
            "seed": decoding.seed,
            "max_tokens": generation.max_output_tokens,
        },
        "text": generation.output.decode(),
        "finish_reason": generation.finish_reason.name,
        "input_token_ids": np.asarray(generation.prompt_ids).tolist(),
        "generated_token_ids": values.token_ids.tolist(),
        "logprobs": (values.logprob_fp / 1e6).tolist(),
        "top_ids": values.top_ids.tolist(),
        "top_logprobs": (values.top_logprob_fp / 1e6).tolist(),
    }


def generation_from_transcript(path: Path, tokenizer: Tokenizer, top_k: int) -> Generation:
    lines = list(islice(read_lines(path), 2))
    if len(lines) != 1:
        raise BadInput(
            f"{path} must hold one transcript on one line, but has {'more' if lines else 'no'} lines"
        )
    try:
        if isinstance(content := lines[0].content, BadInput):
            raise content
        return generation_of(Transcript.model_validate(content), tokenizer, top_k)
    except (ValidationError, BadInput) as error:
        reason = explain(error) if isinstance(error, ValidationError) else error
        raise BadInput(f"cannot commit to {path}: {reason}") from None
