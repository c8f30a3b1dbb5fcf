"""What a provider says happened, in the terms that Tasks and transcripts share."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from verifier.engine.interface import Ids, Sampling
from verifier.models.prompts import Chat, parse_input
from verifier.protocol.generation import DecodingParams, FinishReason
from verifier.protocol.layouts import Array
from verifier.protocol.values import Values
from verifier.task.assessment.rules import Rules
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


class Call(NamedTuple):
    name: str
    arguments: Any  # parsed JSON, or the text where it is not JSON


@dataclass(frozen=True, repr=False)
class Message:
    """What a server took out of the text, and delivered beside it."""

    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    hides_reasoning: bool = False  # the request said so


@dataclass(frozen=True)
class Usage:
    """What the server billed for this answer."""

    prompt: int | None = None
    generated: int | None = None
    choices: int = 1  # some servers bill the prompt once for each

    def fits_prompt(self, length: int) -> bool:
        return self.prompt in (length, length * self.choices)


@dataclass(frozen=True)
class Leeway:
    """What a request leaves to the server. A Worker's order and a transcript leave none of it.

    The server may truncate before or after temperature, and report logprobs before or after either.
    """

    defaults: tuple[Sampling, ...] = ()  # the request under each known server's defaults
    states_temperature: bool = True


@dataclass(frozen=True, repr=False)
class Listing:
    """Which of a server's logprobs are there to compare. `Values` holds a filler for the others."""

    present: Array  # [n, W]: the entry has a number. A row's entries come first, best first
    named: Array  # [n, W]: and we know whose it is
    silent: Array  # [n]: a known quirk explains why the position has no row
    candidates: dict[tuple[int, int], frozenset[int]]  # whose an unnamed entry may be, by row and column

    def from_row(self, first: int) -> "Listing":
        return Listing(self.present[first:], self.named[first:], self.silent[first:], {})


@dataclass(frozen=True, repr=False)
class Recovery:
    """How the ids were come by, where the server gave none."""

    guessed: Array | None = None  # [n]: these tokens are our own split of the text
    has_open_end: bool = False  # the last token is ours, to score the place where the server says it stopped
    is_prompt_ours: bool = False  # it came from our template and tokenizer
    is_prompt_sure: bool = True  # it was given, or it has the length that `usage` states
    is_output_sure: bool = True  # likewise
    unseen: int = 0  # how many tokens at the end the server may have billed and not shown
    is_foreign: bool = False  # the server's tokens are of another vocabulary


@dataclass(frozen=True, repr=False)
class Claim:
    """None stands for what was not served or not stated."""

    prompt: Ids
    generated: Ids
    input: Chat | str | list[int] | None = None
    prompt_limit: int | None = None  # the request cuts the prompt to this many tokens
    text: str | None = None
    from_server: bool = False  # `text` went through a server's own detokenizer, not the protocol's rule
    message: Message | None = None
    values: Values | None = None
    listing: Listing | None = None  # None where every row must be whole
    sampling: Sampling | None = None
    leeway: Leeway | None = None
    seed: int | None = None
    finish_reason: FinishReason | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop_token_ids: tuple[int, ...] = ()
    stop_sequences: tuple[str, ...] = ()
    ignores_eos: bool = False
    rules: Rules = field(default_factory=Rules)
    usage: Usage | None = None
    recovery: Recovery = field(default_factory=Recovery)
    is_constrained: bool = False  # by a grammar or a mask outside `sampling`, or an unread input may be
    committed: bool = False

    @property
    def emitted(self) -> Ids:
        """The tokens that the server accounts for."""
        return self.generated[:-1] if self.recovery.has_open_end else self.generated

    @property
    def is_guess(self) -> bool:
        return not (self.recovery.is_prompt_sure and self.recovery.is_output_sure)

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
        rules = Rules.of(given.form | {"tools": given.tools} if isinstance(given, Chat) else {})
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
            rules=rules,
            is_constrained=given is None or rules.bends_draws,
            committed=committed,
        )
