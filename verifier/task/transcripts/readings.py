"""What a server's answer claims, under each way in which an honest server may have read the request."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from verifier.engine.interface import EngineInfo, Sampling
from verifier.errors import BadInput
from verifier.models.prompts import Chat
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import FinishReason
from verifier.task.assessment import servers
from verifier.task.assessment.assessor import Assessor
from verifier.task.assessment.claim import Claim, Leeway, Recovery, Usage
from verifier.task.assessment.rules import Rules
from verifier.task.transcripts.answers import Answer, answers_in
from verifier.task.transcripts.names import Names, listed_values
from verifier.task.transcripts.pairs import Pair, flat_request
from verifier.task.transcripts.recovery import Output, recover
from verifier.task.transcripts.transcript import Asked, Settings, ending

CONFIG_SETTINGS = "temperature", "top_p", "top_k", "min_p", "repetition_penalty"
CHARACTERS_A_TOKEN = 64  # no text that fits the context has more on average


class _Request(Asked):
    prompt: Any = None
    n: int = 1
    echo: bool = False
    include_reasoning: bool = True
    continue_final_message: bool = False
    truncate_prompt_tokens: int | None = None
    repeat_last_n: int | None = None


@dataclass(frozen=True, repr=False)
class _Recovered:
    answer: Answer
    given: Chat | str | list[int] | None
    prompt: list[int]
    output: Output
    names: Names
    recovery: Recovery


def _with_open_end(claim: Claim, tokenizer: Tokenizer, context_length: int) -> Claim:
    """Where a server says that it stopped and shows no end, an end token is added to score the place."""
    ids, reason = claim.generated, claim.finish_reason
    if reason == FinishReason.STOP_SEQUENCE:
        is_shown = any(stop in tokenizer.decode(ids) for stop in claim.stop_sequences)
    else:
        is_shown = reason != FinishReason.EOS_TOKEN or (len(ids) > 0 and ids[-1] in tokenizer.end_token_ids)
    if is_shown or len(claim.prompt) + len(ids) >= context_length:
        return claim
    generated = np.append(ids, np.uint32(tokenizer.end_token_ids[0]))
    return replace(claim, generated=generated, recovery=replace(claim.recovery, has_open_end=True))


class PairReader:
    def __init__(self, assessor: Assessor, top_k: int, engine: EngineInfo) -> None:
        self._assessor, self._tokenizer, self._top_k, self._engine = (
            assessor,
            assessor.tokenizer,
            top_k,
            engine,
        )
        config = assessor.generation_config
        self._config = {name: config[name] for name in CONFIG_SETTINGS if config.get(name) is not None}

    def claims(self, pair: Pair) -> list[list[Claim]]:
        """For each choice, its readings. They differ only in `sampling`."""
        answers = answers_in(pair.response)
        flat = flat_request(answers[0].settings) | pair.request
        request, settings = _Request.model_validate(flat), Settings.model_validate(flat)
        recovered = [self._recover(answer, request, settings, flat) for answer in answers]
        billed = answers[0].usage.generated if answers[0].usage and (flat.get("best_of") or 1) == 1 else None
        surplus = None if billed is None else billed - sum(len(one.output.ids) for one in recovered)
        samplings, leeway = self._samplings(flat, request, answers[0].fingerprint)
        claims = (self._claim(one, request, settings, Rules.of(flat), surplus) for one in recovered)
        return [[replace(claim, sampling=x, leeway=leeway) for x in samplings] for claim in claims]

    def _samplings(
        self, flat: dict[str, Any], request: _Request, fingerprint: str | None
    ) -> tuple[list[Sampling], Leeway]:
        """Penalties and their rules each need the engine. Truncation does not: only what is stated excludes.

        Where no temperature is stated, the warmest default stands for all, since a colder one is as likely.
        """
        possible = []
        for server in servers.SERVERS:
            for defaults in ({**server.defaults, **self._config}, server.defaults):
                if server.fingerprint in (None, fingerprint):
                    settings = Settings.model_validate({"temperature": 1.0, **defaults, **flat})
                    sampling = settings.for_engine(self._engine.vocab_size)
                    assert sampling
                    window = server.penalty_window if request.repeat_last_n is None else request.repeat_last_n
                    if sampling.has_penalties and server.penalty_window:
                        off = replace(sampling, presence_penalty=0, frequency_penalty=0, repetition_penalty=1)
                        span = min(window, 2**31) if window > 0 else 2**31
                        sampling = replace(sampling, penalty_window=span) if window else off
                    elif sampling.repetition_penalty != 1:
                        sampling = replace(sampling, repetition_in_prompt=server.repetition_in_prompt)
                    possible.append(sampling)
        stated = Settings.model_validate(flat)
        loosest = {"top_k": max(stated.top_k, 0), "top_p": stated.top_p, "min_p": stated.min_p}
        warmest = max(sampling.temperature for sampling in possible)
        samplings = dict.fromkeys(replace(x, temperature=warmest, **loosest) for x in possible)  # type: ignore[arg-type]
        return list(samplings), Leeway(tuple(dict.fromkeys(possible)), stated.temperature is not None)

    def _given(self, request: _Request, flat: dict[str, Any], index: int) -> Chat | str | list[int] | None:
        if chat := request.chat():
            names = "add_generation_prompt", "reasoning_effort", "documents"
            settings = {name: flat[name] for name in names if name in flat} | chat.settings
            return replace(chat, settings=settings, is_continued=request.continue_final_message)
        prompt = request.prompt
        if isinstance(prompt, list) and prompt and all(isinstance(one, str | list) for one in prompt):
            prompt = prompt[min(index // max(request.n, 1), len(prompt) - 1)]
        if prompt is None or isinstance(prompt, str):
            return prompt
        if isinstance(prompt, list) and all(type(id) is int and 0 <= id < 2**32 for id in prompt):
            return prompt
        raise BadInput("the request's prompt is neither a text, nor token ids, nor a list of those")

    def _prompt(
        self, given: Chat | str | list[int] | None, limit: int | None, usage: Usage | None
    ) -> tuple[list[int], bool]:
        """Our own prompt, and whether `usage` bears it out."""
        if given is None:
            raise BadInput("the request has neither messages nor a prompt")
        if isinstance(given, list):
            return given[-limit:] if limit else given, not (usage and usage.prompt) or usage.fits_prompt(
                len(given)
            )
        self._require_short(len(given) if isinstance(given, str) else len(str(given.messages)), limit)
        test = self._assessor.prompt_test
        first = next(others := test.candidates(given, limit))
        if not (usage and usage.prompt):
            return first, False
        if usage.fits_prompt(len(first)):
            return first, not test.varies_by_server(given)
        fitting = list(
            dict.fromkeys(tuple(ids) for ids in chain([first], others) if usage.fits_prompt(len(ids)))
        )
        return list(fitting[0]) if fitting else first, False

    def _require_short(self, characters: int, limit: int | None = None) -> None:
        if characters > CHARACTERS_A_TOKEN * self._engine.context_length and not limit:
            raise BadInput(
                f"{characters:,} characters exceed the context of {self._engine.context_length:,} tokens"
            )

    def _recover(
        self, answer: Answer, request: _Request, settings: Settings, flat: dict[str, Any]
    ) -> _Recovered:
        given, usage = self._given(request, flat, answer.index), answer.usage
        if (
            usage
            and isinstance(request.prompt, list)
            and len(request.prompt) > 1
            and given is not request.prompt
        ):
            usage = replace(usage, prompt=None)  # it is the sum over several prompts
        answer, names = replace(answer, usage=usage), Names(self._tokenizer.vocabulary, answer.rows)
        ids = chain(
            answer.prompt_ids or (), answer.token_ids or (), (row.emitted.id or 0 for row in answer.rows)
        )
        if (
            is_foreign := (answer.text is not None and max(ids, default=0) >= self._engine.vocab_size)
            or names.is_foreign()
        ):
            answer = replace(answer, prompt_ids=None, token_ids=None, rows=[])
        prompt, is_sure = answer.prompt_ids, True
        if prompt is None:
            prompt, is_sure = self._prompt(given, self._limit(request), usage)
        if request.echo:
            answer = self._without_echo(answer, given, prompt)
        self._require_short(len(answer.text or "") + len(answer.message.reasoning if answer.message else ""))
        output = recover(answer, names, prompt, self._tokenizer, may_stop_early=bool(settings.stop))
        recovery = Recovery(
            is_prompt_ours=answer.prompt_ids is None, is_prompt_sure=is_sure, is_foreign=is_foreign
        )
        return _Recovered(answer, given, prompt, output, names, recovery)

    @staticmethod
    def _limit(request: _Request) -> int | None:
        return max(request.truncate_prompt_tokens or 0, 0) or None

    def _without_echo(
        self, answer: Answer, given: Chat | str | list[int] | None, prompt: list[int]
    ) -> Answer:
        """A completion echoes its prompt, with rows for it. A chat echoes the assistant's last message."""
        rows, ids, text = answer.rows, answer.token_ids, answer.text or ""
        if isinstance(given, Chat):
            try:
                echoes = [given.texts()[-1]] if given.messages[-1].get("role") == "assistant" else []
            except (LookupError, TypeError, ValueError, AttributeError):  # then no template can render it
                echoes = []
        else:
            echoes = [
                self._tokenizer.backend.decode(prompt, skip_special_tokens=skip) for skip in (False, True)
            ]
            echoes = [given, *echoes] if isinstance(given, str) else echoes
            if len(rows) >= len(prompt) and rows and rows[0].emitted.logprob is None:
                rows = rows[len(prompt) :]
            if ids and ids[: len(prompt)] == prompt and len(ids) != len(rows):
                ids = ids[len(prompt) :]
        # The text may lack the echo, and then begin with the same words by chance.
        is_plain = ids is not None and text.strip() == self._tokenizer.backend.decode(ids).strip()
        echo = "" if is_plain else next(filter(text.startswith, echoes), "")
        return replace(answer, text=answer.text and text.removeprefix(echo), rows=rows, token_ids=ids)

    def _claim(
        self, one: _Recovered, request: _Request, settings: Settings, rules: Rules, surplus: int | None
    ) -> Claim:
        """`surplus` is how many more tokens the whole response bills than we recovered from it."""
        answer, output, tokenizer = one.answer, one.output, self._tokenizer
        count, usage = len(output.ids), answer.usage
        reason = ending(answer.finish_reason, output.ids, settings, tokenizer.end_token_ids)
        claim = Claim(
            prompt=np.array(one.prompt, np.uint32),
            generated=np.array(output.ids, np.uint32),
            input=one.given,
            prompt_limit=self._limit(request),
            text=answer.text,
            message=answer.message and replace(answer.message, hides_reasoning=not request.include_reasoning),
            finish_reason=reason,
            usage=usage and replace(usage, generated=None if surplus is None else max(count + surplus, 0)),
            recovery=one.recovery,
            **settings.claimed(rules),
        )
        if claim.seed is not None:  # vLLM draws each further choice with the next seed
            claim = replace(claim, seed=claim.seed + answer.index % max(request.n, 1))
        claim = _with_open_end(claim, tokenizer, self._engine.context_length)
        if claim.recovery.has_open_end:
            output.add(int(claim.generated[-1]), silent=True)
        unseen = self._unseen(claim, output) * (usage.choices if usage else 1)
        if output.is_given:
            is_sure = True
        elif any(output.guessed):  # at most the end token may be unseen, or the count says little
            is_sure = surplus is not None and 0 <= surplus <= claim.recovery.has_open_end * (
                usage.choices if usage else 1
            )
        else:
            is_sure = surplus is None or 0 <= surplus <= unseen + claim.recovery.has_open_end
        recovery = replace(
            claim.recovery,
            guessed=np.array(output.guessed) if any(output.guessed) else None,
            is_output_sure=is_sure and not output.is_invented and not claim.recovery.is_foreign,
            unseen=unseen,
        )
        claim = replace(claim, recovery=recovery)
        if not any(row and row.emitted.logprob is not None for row in output.rows):
            return claim
        values, listing = listed_values(
            one.names, tokenizer.vocabulary, output.ids, output.rows, output.silent, self._top_k
        )
        return replace(claim, values=values, listing=listing)

    @staticmethod
    def _unseen(claim: Claim, output: Output) -> int:
        if claim.recovery.has_open_end:
            return max((len(stop.encode()) for stop in claim.stop_sequences), default=0)
        is_cut = claim.finish_reason == FinishReason.MAX_OUTPUT_TOKENS and not output.is_given
        return servers.UNFINISHED_CHARACTER if is_cut else 0
