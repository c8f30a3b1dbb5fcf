"""What a server's answer claims, under each way in which an honest server may have read the request."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from verifier.engine.interface import EngineInfo
from verifier.errors import BadInput
from verifier.models.prompts import Chat
from verifier.protocol.generation import FinishReason
from verifier.task.assessment.assessor import Assessor
from verifier.task.assessment.claim import Claim, Recovery
from verifier.task.assessment.rules import Rules
from verifier.task.assessment.servers import STOPS, UNFINISHED_CHARACTER
from verifier.task.assessment.text import trimmed
from verifier.task.transcripts.answers import Answer, answers_in
from verifier.task.transcripts.asked import ServerRequest, samplings
from verifier.task.transcripts.names import Names, listed_values
from verifier.task.transcripts.pairs import Pair, flat_request
from verifier.task.transcripts.prompting import Prompt, prompt_of, without_echo
from verifier.task.transcripts.recovery import Output, recover
from verifier.task.transcripts.transcript import Settings, ending

CHARACTERS_A_TOKEN = 64  # no text that fits the context has more on average


@dataclass(frozen=True, repr=False)
class _Recovered:
    answer: Answer
    prompt: Prompt
    output: Output
    names: Names
    is_foreign: bool


class PairReader:
    def __init__(self, assessor: Assessor, top_k: int, engine: EngineInfo) -> None:
        self._assessor, self._tokenizer = assessor, assessor.tokenizer
        self._top_k, self._engine = top_k, engine

    def claims(self, pair: Pair) -> list[list[Claim]]:
        """For each choice, its readings. They differ only in `sampling`."""
        answers = answers_in(pair.response)
        flat, usage = flat_request(answers[0].settings) | pair.request, answers[0].usage
        request, settings, rules = (
            ServerRequest.model_validate(flat),
            Settings.model_validate(flat),
            Rules.of(flat),
        )
        recovered = [self._recover(answer, request, settings) for answer in answers]
        billed = usage.generated if usage and "best_of" not in rules.unfollowed else None
        surplus = None if billed is None else billed - sum(len(one.output.ids) for one in recovered)
        config, vocab_size = self._assessor.generation_config, self._engine.vocab_size
        readings, leeway = samplings(flat, config, answers[0].fingerprint, vocab_size)
        claims = (self._claim(one, request, settings, rules, surplus) for one in recovered)
        return [
            [replace(claim, sampling=sampling, leeway=leeway) for sampling in readings] for claim in claims
        ]

    def _require_short(self, text: str) -> None:
        """Before the tokenizer spends any time on it."""
        if len(text) > CHARACTERS_A_TOKEN * (context := self._engine.context_length):
            raise BadInput(f"{len(text):,} characters exceed the context of {context:,} tokens")

    def _recover(self, answer: Answer, request: ServerRequest, settings: Settings) -> _Recovered:
        given, names = request.input_of(answer.index), Names(self._tokenizer.vocabulary, answer.rows)
        if answer.usage and len(request.prompts) > 1:  # its count is the sum over the prompts
            answer = replace(answer, usage=replace(answer.usage, prompt=None))
        ids = chain(answer.prompt_ids or (), answer.token_ids or (), (x.emitted.id or 0 for x in answer.rows))
        is_outside = answer.text is not None and max(ids, default=0) >= self._engine.vocab_size
        if is_foreign := is_outside or names.is_foreign():
            answer = replace(answer, prompt_ids=None, token_ids=None, rows=[])
        if answer.prompt_ids is None and not request.prompt_limit:
            self._require_short(str(given.messages if isinstance(given, Chat) else given))
        prompt = prompt_of(given, answer, request.prompt_limit, self._assessor.prompt_test)
        if request.echo or (isinstance(prompt.given, Chat) and prompt.given.is_continued):
            answer = without_echo(answer, prompt, self._tokenizer)
        self._require_short((answer.text or "") + (answer.message.reasoning if answer.message else ""))
        may_stop_early = bool(settings.stop) and (answer.finish_reason or "").lower() in STOPS
        output = recover(answer, names, prompt.ids, self._tokenizer, may_stop_early=may_stop_early)
        return _Recovered(answer, prompt, output, names, is_foreign)

    def _has_open_end(self, one: _Recovered, reason: FinishReason | None, settings: Settings) -> bool:
        """Whether the server says that it stopped and shows no end, with room to score one more token."""
        ids = one.output.ids
        if reason == FinishReason.STOP_SEQUENCE:
            is_shown = any(stop in self._tokenizer.decode(ids) for stop in settings.stop)
        else:
            is_shown = reason != FinishReason.EOS_TOKEN or bool(
                {*ids[-1:]} & {*self._tokenizer.end_token_ids}
            )
        return not is_shown and len(one.prompt.ids) + len(ids) < self._engine.context_length

    def _recovery(
        self, one: _Recovered, reason: FinishReason | None, settings: Settings, surplus: int | None
    ) -> Recovery:
        """`surplus` is how many more tokens the whole response bills than we recovered from it."""
        answer, output, has_open_end = one.answer, one.output, self._has_open_end(one, reason, settings)
        choices, unseen = answer.usage.choices if answer.usage else 1, 0
        if has_open_end:
            unseen = choices * max((len(stop.encode()) for stop in settings.stop), default=0)
        elif reason == FinishReason.MAX_OUTPUT_TOKENS and not output.is_given:
            unseen = choices * UNFINISHED_CHARACTER
        # The unseen tokens must be the last ones, which a guess or a longer text leaves in doubt.
        spells_the_text = trimmed(self._tokenizer.backend.decode(output.ids)) == trimmed(answer.text or "")
        slack = choices * has_open_end + unseen * (spells_the_text and not any(output.guessed))
        is_counted = output.is_given or (surplus is not None and 0 <= surplus <= slack)
        return Recovery(
            guessed=np.array(output.guessed + [False] * has_open_end) if any(output.guessed) else None,
            has_open_end=has_open_end,
            is_prompt_ours=answer.prompt_ids is None,
            is_prompt_sure=one.prompt.is_sure,
            is_output_sure=is_counted and not (output.is_invented or one.is_foreign),
            unseen=unseen,
            is_foreign=one.is_foreign,
        )

    def _claim(
        self, one: _Recovered, request: ServerRequest, settings: Settings, rules: Rules, surplus: int | None
    ) -> Claim:
        answer, output, tokenizer = one.answer, one.output, self._tokenizer
        reason = ending(answer.finish_reason, output.ids, settings, tokenizer.end_token_ids)
        recovery = self._recovery(one, reason, settings, surplus)
        billed = None if surplus is None else max(len(output.ids) + surplus, 0)
        if recovery.has_open_end:
            output.add(tokenizer.end_token_ids[0], silent=True)
        values = listing = None
        if any(row and row.emitted.logprob is not None for row in output.rows):
            values, listing = listed_values(
                one.names, tokenizer.vocabulary, output.ids, output.rows, output.silent, self._top_k
            )
        claim = Claim(
            prompt=np.array(one.prompt.ids, np.uint32),
            generated=np.array(output.ids, np.uint32),
            input=one.prompt.given,
            prompt_limit=request.prompt_limit,
            text=answer.text,
            message=answer.message and replace(answer.message, hides_reasoning=not request.include_reasoning),
            values=values,
            listing=listing,
            finish_reason=reason,
            usage=answer.usage and replace(answer.usage, generated=billed),
            recovery=recovery,
            **settings.claimed(rules),
        )
        # vLLM draws each further choice with the next seed.
        return (
            claim
            if claim.seed is None
            else replace(claim, seed=claim.seed + answer.index % max(request.n, 1))
        )
