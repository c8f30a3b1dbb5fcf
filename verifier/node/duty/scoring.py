"""Scoring a duty's tokens, once the checks that need the model have passed."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count

from verifier.engine.interface import Scores
from verifier.errors import InvalidEvidence
from verifier.node.duty.evidence import Evidence
from verifier.node.duty.state import Duty
from verifier.node.waiting import persist
from verifier.task.checks import check_decode, check_scorable
from verifier.task.data import Tokens
from verifier.task.pipeline import Verifier
from verifier.task.scoring import scoring_request

LAST = 2**62  # the deadline of work that no duty waits for


@dataclass
class Scoring:
    duty: Duty
    evidence: Evidence
    verifier: Verifier
    unscorable: InvalidEvidence | None = None
    not_the_decode: InvalidEvidence | None = None
    scores: Scores | None = None
    is_done: bool = False
    saw_values: bool = False  # whether the scores hold what the assessment needs of the Worker's lists

    async def run(self, deadline: int) -> None:
        """Waits for the data and the model. A fault of the engine is retried for as long as this runs."""
        duty, evidence, services = self.duty, self.evidence, self.duty.services
        await evidence.changed.until(lambda: evidence.output and evidence.tokens)
        assert evidence.tokens
        await asyncio.shield(services.models.load(duty.model_key))
        await asyncio.to_thread(self._check, evidence.tokens)
        evidence.changed.fire()
        if self.unscorable:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(services.clock.seconds_until(duty.deadline) / 4):
                await evidence.changed.until(lambda: evidence.is_settled("values"))
        # Only the first try carries the assessment's extras, so that a fault in them cannot cost the vote.
        tries = count()
        await persist(
            lambda: self._score(deadline, with_extras=not next(tries)),
            "scoring",
            on=Exception,
            longest_pause=min(5, 2 * services.clock.block_seconds),
            on_failure=services.metrics.faults.labels("engine").inc,
            fields=duty.labels,
        )

    def _check(self, tokens: Tokens) -> None:
        info = self.verifier.scorer.info
        try:
            check_scorable(tokens.prompt, tokens.generated, info.vocab_size, info.context_length)
        except InvalidEvidence as failure:
            self.unscorable = failure
            return
        assert self.evidence.output
        try:
            check_decode(self.evidence.output, self.verifier.tokenizer.output_text(tokens.generated))
        except InvalidEvidence as failure:
            self.not_the_decode = failure

    async def _score(self, deadline: int, with_extras: bool) -> None:
        tokens, values, verifier = self.evidence.tokens, self.evidence.values, self.verifier
        assert tokens
        request = scoring_request(tokens.prompt, tokens.generated, verifier.model.profile.required_top_k)
        if with_extras:
            request = verifier.assessor.request(request, tokens, values, verifier.scorer.info.vocab_size)
        if request:
            self.scores = await asyncio.wrap_future(
                verifier.scorer.submit(replace(request, deadline=deadline))
            )
            self.duty.services.metrics.tokens.labels(verifier.model.name).inc(request.tokens)
        self.is_done, self.saw_values = True, with_extras and values is not None
        self.evidence.changed.fire()
