"""A request to a server, and the ways of sampling that it leaves open."""

from dataclasses import replace
from typing import Any

from verifier.engine.interface import Sampling
from verifier.errors import BadInput
from verifier.models.prompts import Chat
from verifier.task.assessment.claim import Leeway
from verifier.task.assessment.servers import SERVERS, Server
from verifier.task.transcripts.transcript import Asked, Settings

CONFIG_SETTINGS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
TEMPLATE_VARIABLES = "add_generation_prompt", "reasoning_effort", "documents"
WHOLE_HISTORY = 2**31
Input = Chat | str | list[int]


class ServerRequest(Asked):
    """What a server reads besides `Settings`."""

    prompt: Any = None
    n: int = 1
    echo: bool = False
    include_reasoning: bool = True
    continue_final_message: bool = False
    truncate_prompt_tokens: int = 0
    repeat_last_n: int | None = None
    add_generation_prompt: Any = None
    reasoning_effort: Any = None
    documents: Any = None

    @property
    def prompt_limit(self) -> int | None:
        return max(self.truncate_prompt_tokens, 0) or None

    @property
    def prompts(self) -> list[Any]:
        """A completion may be asked for several at once."""
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and all(isinstance(one, str | list) for one in prompt)
        return list(prompt) if is_batch else [prompt]

    def input_of(self, choice: int) -> Input | None:
        if chat := self.chat():
            settings = self.model_dump(include=set(TEMPLATE_VARIABLES), exclude_none=True) | chat.settings
            return replace(chat, settings=settings, is_continued=self.continue_final_message)
        prompt = self.prompts[min(choice // max(self.n, 1), len(self.prompts) - 1)]
        if prompt is None or isinstance(prompt, str):
            return prompt
        if isinstance(prompt, list) and all(type(id) is int and 0 <= id < 2**32 for id in prompt):
            return prompt
        raise BadInput("the request's prompt is neither a text, nor token ids, nor a list of those")


def _by_its_rules(server: Server, sampling: Sampling, window: int | None) -> Sampling:
    """Rules that make no difference are left at their defaults, so that equal readings are scored once."""
    if not (sampling.has_penalties and server.penalty_window):
        return replace(
            sampling, repetition_in_prompt=server.repetition_in_prompt or sampling.repetition_penalty == 1
        )
    if window == 0:
        return replace(sampling, presence_penalty=0, frequency_penalty=0, repetition_penalty=1)
    window = server.penalty_window if window is None else window
    return replace(sampling, penalty_window=window if 0 < window < WHOLE_HISTORY else WHOLE_HISTORY)


def samplings(
    request: dict[str, Any], generation_config: dict[str, Any], fingerprint: str | None, vocab_size: int
) -> tuple[list[Sampling], Leeway]:
    """What the engine must weigh: one for each rule and default of the penalties.

    Only a stated truncation can exclude a token. Where no temperature is stated, the warmest default stands
    for all, since the tokens of a colder sampler are likelier still.
    """
    config = {name: x for name in CONFIG_SETTINGS if (x := generation_config.get(name)) is not None}
    stated, window = Settings.model_validate(request), ServerRequest.model_validate(request).repeat_last_n
    possible = []
    for server in (server for server in SERVERS if server.fingerprint in (None, fingerprint)):
        for defaults in ({**server.defaults, **config}, server.defaults):
            sampling = Settings.model_validate({"temperature": 1.0, **defaults, **request}).for_engine(
                vocab_size
            )
            assert sampling
            possible.append(_by_its_rules(server, sampling, window))
    warmest, top_k, top_p = (
        max(x.temperature for x in possible),
        max(stated.top_k, 0),
        max(stated.top_p, 1e-9),
    )
    loosest = (
        replace(x, temperature=warmest, top_k=top_k, top_p=top_p, min_p=stated.min_p) for x in possible
    )
    return list(dict.fromkeys(loosest)), Leeway(
        tuple(dict.fromkeys(possible)), stated.temperature is not None
    )
