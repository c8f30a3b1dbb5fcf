"""Scoring a duty's tokens, once the checks that need the model have passed."""

import asyncio
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

from verifier.engine.interface import Scores
from verifier.errors import InvalidEvidence
from verifier.node.duty.evidence import Evidence
from verifier.node.duty.state import Duty
from verifier.node.journal.store import OWN_VALUES, WORKER_VALUES
from verifier.protocol.values import Values
from verifier.task.assessment.claim import Claim
from verifier.task.pipeline import Verifier
from verifier.task.receipt import pack_values, unpack_values
from verifier.task.scoring import Prefill

LAST = 2**62  # the deadline of work that no duty waits for
_ASSESSMENT_TRIES = 3


@dataclass
class Scoring:
    duty: Duty
    evidence: Evidence
    unscorable: str | None = None
    not_the_decode: str | None = None
    scores: Scores | None = None
    values: Values | None = None  # ours; all missing for a Task that cannot be scored
    stack: dict[str, str] | None = None
    is_assessable: bool = False  # whether the scores hold all that the assessment needs

    async def restore(self) -> bool:
        """Take up what was stored before a restart. The commit then needs no model."""
        record = self.duty.record
        if not (stored := await self.duty.blob(OWN_VALUES)):
            return False
        self.unscorable, self.not_the_decode, self.stack = (
            record.unscorable,
            record.not_the_decode,
            record.stack,
        )
        self.values = await asyncio.to_thread(unpack_values, stored, "the journal")
        return True

    async def packed(self) -> tuple[dict[str, bytes | None], dict[str, Any]]:
        """Both sides' values and what we found, as the journal holds them."""
        duty, ours, worker = self.duty, self.values, self.evidence.values
        assert ours is not None
        blobs: dict[str, bytes | None] = {OWN_VALUES: await asyncio.to_thread(pack_values, ours)}
        if worker is not None and not self.unscorable:
            blobs[WORKER_VALUES] = await asyncio.to_thread(pack_values, worker)
        refusal = self.evidence.values_refusal or duty.record.values_refusal
        return blobs, {
            "stack": self.stack,
            "unscorable": self.unscorable,
            "not_the_decode": self.not_the_decode,
            "values_refusal": refusal if worker is None else None,
        }

    async def run(self, deadline: int) -> None:
        """Waits for the data and the model. A fault of the engine is retried for as long as this runs."""
        duty, evidence, models = self.duty, self.evidence, self.duty.services.models
        loading = models.load(duty.model_key)
        evidence.gather()
        await duty.until(lambda: evidence.output and evidence.tokens)
        await asyncio.shield(loading)
        verifier = await models.verifier(duty.model_key)
        prefill = await duty.retry(lambda: asyncio.to_thread(self._check, verifier), "checking", "engine")
        duty.changed.fire()
        if not prefill:
            return
        patience = duty.services.clock.seconds_until(duty.deadline) / 4
        await duty.until(lambda: evidence.is_settled("values"), patience)
        # Only the first tries carry the assessment's extras, so that a fault in them costs no vote.
        tries, with_extras = count(), _ASSESSMENT_TRIES if deadline == LAST else 1
        await duty.retry(
            lambda: self._score(verifier, prefill, deadline, next(tries) < with_extras),
            "scoring",
            "engine",
        )

    def _check(self, verifier: Verifier) -> Prefill | None:
        output, tokens = self.evidence.output, self.evidence.tokens
        assert output and tokens
        self.stack = verifier.scorer.info.stack
        try:
            prefill = verifier.prefill(tokens.prompt, tokens.generated)
        except InvalidEvidence as failure:
            self.unscorable = str(failure)
            self.values = Values.all_missing(tokens.generated, self.duty.profile.required_top_k)
            return None
        try:
            verifier.check_output(output, tokens)
        except InvalidEvidence as failure:
            self.not_the_decode = str(failure)
        return prefill

    async def _score(self, verifier: Verifier, prefill: Prefill, deadline: int, with_extras: bool) -> None:
        tokens, worker, request = self.evidence.tokens, self.evidence.values, prefill.request
        assert tokens
        if with_extras:
            request = verifier.assessed_request(prefill, Claim.of_task(tokens, worker))
        if request:
            self.scores = await asyncio.wrap_future(
                verifier.scorer.submit(replace(request, deadline=deadline))
            )
            self.duty.services.metrics.tokens.labels(verifier.model.name).inc(request.tokens)
        self.values = await asyncio.to_thread(prefill.values, self.scores)
        self.is_assessable = with_extras and worker is not None
        self.duty.changed.fire()
