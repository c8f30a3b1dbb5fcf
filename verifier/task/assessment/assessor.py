"""Assess one model's Tasks, from the same prefill that the vote comes from."""

from dataclasses import replace

import numpy as np

from verifier.engine.interface import Request, Scores
from verifier.models.profiles import ModelProfile
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.values import Values
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.record import Assessment, Finding, Status
from verifier.task.data import Tokens


class Assessor:
    def __init__(self, tokenizer: Tokenizer, model: ModelProfile | None = None) -> None:
        """The bounds are those in the Profile's folder. Without any, no statistic can reject."""
        self.tokenizer = tokenizer

    def request(
        self, request: Request | None, tokens: Tokens, worker: Values | None, vocab_size: int
    ) -> Request | None:
        """`scoring_request`'s result, asking also for what the assessment needs. It changes no value."""
        return self.claim_request(request, Claim.of_task(tokens, worker), vocab_size)

    def assess(
        self,
        tokens: Tokens,
        worker: Values | None,
        scores: Scores | None,
        *,
        input: bytes | None,
        output: bytes | None,
        committed: bool,
    ) -> Assessment:
        """None stands for what was not served. `worker` may be given although `request` did not have it."""
        return self.assess_claim(Claim.of_task(tokens, worker, input, output, committed), scores)

    def claim_request(self, request: Request | None, claim: Claim, vocab_size: int) -> Request | None:
        if request is None:
            return None
        probes = None
        if claim.values is not None:
            ids = claim.values.top_ids[-len(request.output) :]
            probes = np.where(ids < vocab_size, ids, 0).astype(np.uint32)
        return replace(request, probe_ids=probes, sampling=claim.sampling)

    def assess_claim(self, claim: Claim, scores: Scores | None) -> Assessment:
        status = Status.PASS if claim.committed else Status.UNCHECKED
        message = "the Worker signed all of this" if claim.committed else "no signature binds the provider"
        return Assessment.of([Finding(id="commitment", status=status, message=message)])
