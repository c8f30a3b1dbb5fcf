"""What a provider says happened, in the terms that Tasks and transcripts share."""

import hashlib
from dataclasses import dataclass
from typing import Self

from verifier.engine.interface import Ids, Sampling
from verifier.models.prompts import Chat, parse_input
from verifier.protocol.generation import DecodingParams, FinishReason
from verifier.protocol.values import Values
from verifier.task.data import Tokens

MAX_INPUT_BYTES = 4 << 20  # about a million tokens; a larger input is not read


def sampling_of(params: DecodingParams) -> Sampling:
    return Sampling(
        temperature=params.temperature_milli / 1000 if params.sampling_enabled else 0.0,
        top_k=params.top_k,
        top_p=params.top_p_ppm / 1e6,
        presence_penalty=params.presence_penalty_milli / 1000,
        frequency_penalty=params.frequency_penalty_milli / 1000,
        repetition_penalty=params.repetition_penalty_ppm / 1e6,
    )


@dataclass(frozen=True, repr=False)
class Claim:
    """None stands for what was not served or not stated."""

    prompt: Ids
    generated: Ids
    input: Chat | str | list[int] | None = None
    text: str | None = None
    from_server: bool = False  # `text` went through a server's own detokenizer, not the protocol's rule
    parsed: tuple[str, ...] = ()  # what a server took out of the text: reasoning, and tool calls' strings
    values: Values | None = None
    sampling: Sampling | None = None
    seed: int | None = None
    finish_reason: FinishReason | None = None
    max_tokens: int | None = None
    stop_token_ids: tuple[int, ...] = ()
    stop_sequences: tuple[str, ...] = ()
    ignores_eos: bool = False
    is_constrained: bool = False  # by a grammar or bias outside `sampling`, or an unread input may be
    may_be_tempered: bool = False  # the logprobs may be those after temperature, as SGLang reports them
    committed: bool = False

    def digest(self, *, with_answer: bool) -> bytes:
        """Tells one request, or one request and its answer, from another."""
        settings = repr((self.sampling, self.seed, len(self.prompt))).encode()
        answer = self.generated.tobytes() if with_answer else b""
        return hashlib.sha256(settings + self.prompt.tobytes() + answer).digest()

    @classmethod
    def of_task(
        cls,
        tokens: Tokens,
        values: Values | None = None,
        input: bytes | None = None,
        output: bytes | None = None,
        committed: bool = False,
    ) -> Self:
        decoding = tokens.params.decoding_params
        given = None if input is None or len(input) > MAX_INPUT_BYTES else parse_input(input)
        return cls(
            prompt=tokens.prompt,
            generated=tokens.generated,
            input=given,
            text=None if output is None else output.decode(errors="replace"),
            values=values,
            sampling=sampling_of(decoding),
            seed=decoding.seed,
            finish_reason=tokens.finish_reason,
            max_tokens=tokens.params.max_output_tokens,
            stop_token_ids=decoding.stop_token_ids,
            stop_sequences=decoding.stop_sequences,
            is_constrained=given is None or (isinstance(given, Chat) and given.is_constrained),
            committed=committed,
        )
