"""Assess one model's Tasks, from the same prefill that the vote comes from."""

from dataclasses import dataclass, replace

import numpy as np

from verifier.engine.interface import Request, Scores
from verifier.files import read_json
from verifier.models.profiles import ModelProfile
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.values import Values
from verifier.task.assessment.bounds import Bounds, load_bounds
from verifier.task.assessment.claim import MAX_INPUT_BYTES, Claim
from verifier.task.assessment.logprobs import (
    Errors,
    before_temperature,
    claims_finding,
    measure,
    model_findings,
)
from verifier.task.assessment.output import length_finding, text_finding
from verifier.task.assessment.prompt import PromptTest
from verifier.task.assessment.record import Assessment, Finding, Status
from verifier.task.assessment.sampling import Drawn, is_greedy, sampling_findings
from verifier.task.data import Tokens

MIN_WIDTH = 5  # of a claimed list, where no Profile gives K


def _unchecked(name: str, message: str) -> Finding:
    return Finding(id=name, status=Status.UNCHECKED, message=message)


@dataclass(frozen=True, repr=False)
class Examined:
    """A claim with the findings that need no model. It has let go of the input and the text."""

    claim: Claim
    findings: tuple[Finding, ...]

    def scored_values(self, scores: Scores) -> tuple[Values | None, int]:
        """The claimed rows that we scored, and the first one's position: 1 after an empty prompt."""
        values, first = self.claim.values, len(self.claim.generated) - len(scores.logprob)
        return (values.rows(slice(first, None)) if values is not None and first else values), first

    def errors(self, scores: Scores | None) -> Errors | None:
        claimed, first = self.scored_values(scores) if scores else (None, 0)
        if not (scores and claimed and claimed.finite.any()):
            return None
        readings, sampling = [claimed], self.claim.sampling
        if self.claim.may_be_tempered and sampling and scores.draws and not is_greedy(sampling):
            readings.append(before_temperature(claimed, scores, sampling.temperature))
        measured = (measure(reading, scores, first) for reading in readings)
        return min(measured, key=lambda errors: errors.centred.sum() + errors.level.sum())


class Assessor:
    """Total: whatever a Worker committed or a user sent, it gives an Assessment."""

    def __init__(self, tokenizer: Tokenizer, model: ModelProfile | None = None) -> None:
        """The bounds are those in the Profile's folder. Without any, no statistic can reject."""
        self.tokenizer = tokenizer
        self.bounds = load_bounds(model) if model else Bounds()
        self._width = model.profile.required_top_k if model else MIN_WIDTH
        self._prompt_test = PromptTest(tokenizer)
        config = read_json(tokenizer.folder / "config.json", optional=True)
        self._vocab_size = config.get("text_config", config).get("vocab_size", 2**32)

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
        return self.conclude(self.examine(Claim.of_task(tokens, worker, input, output, committed)), scores)

    def claim_request(self, request: Request | None, claim: Claim, vocab_size: int) -> Request | None:
        if request is None:
            return None
        probes = None
        if claim.values is not None and claim.values.top_k:
            ids = claim.values.top_ids[-len(request.output) :]
            probes = np.where(ids < vocab_size, ids, 0).astype(np.uint32)
        return replace(request, probe_ids=probes, sampling=claim.sampling)

    def examine(self, claim: Claim) -> Examined:
        if claim.input is None:
            prompt = _unchecked(
                "prompt", f"the input is not available, or is over {MAX_INPUT_BYTES >> 20} MiB"
            )
        else:
            prompt = self._prompt_test(claim.input, claim.prompt)
        findings = text_finding(claim, self.tokenizer), prompt, length_finding(claim, self.tokenizer)
        return Examined(replace(claim, input=None, text=None, parsed=(), stop_sequences=()), findings)

    def conclude(self, examined: Examined, scores: Scores | None, bounds: Bounds | None = None) -> Assessment:
        """`bounds` stand in for our own, as they do in cross-validation."""
        claim, bounds = examined.claim, bounds or self.bounds
        # A grammar changes both the draws and, in vLLM, the logprobs, and we cannot follow it.
        may_reject = bool(bounds.fit) and not claim.is_constrained
        findings = list(examined.findings)
        evidence: dict[str, object] = {}
        if claim.sampling and scores and scores.draws:
            claimed, first = examined.scored_values(scores)
            drawn = Drawn(claim.sampling, scores, scores.draws, claimed, bounds, first)
            findings += (tested := sampling_findings(drawn, may_reject=may_reject))
            if not is_greedy(claim.sampling) and not claim.is_constrained:
                evidence = {f"{f.id}_evidence": f.statistic for f in tested if f.id != "excluded"}
                evidence["draw"] = None if claim.seed is None else claim.digest(with_answer=True)[:4].hex()
        else:
            absent = "no token was scored" if claim.sampling else "the sampling settings are not stated"
            findings.append(_unchecked("sampling", absent))
        if claim.values is None:
            findings.append(_unchecked("claims", "no claimed logprobs are available"))
        else:
            findings.append(claims_finding(claim.values, self._width, self._vocab_size))
        if errors := examined.errors(scores):
            findings += model_findings(errors, bounds, may_reject=may_reject)
        else:
            findings.append(_unchecked("model", "there is no logprob to compare"))
        signed = Finding(id="commitment", status=Status.PASS, message="the Worker signed all of this")
        findings.append(signed if claim.committed else _unchecked("commitment", "no signature was checked"))
        return Assessment.of(findings, calibrated=bool(bounds.fit), **evidence)
