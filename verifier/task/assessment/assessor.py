"""Assess one model's Tasks, from the same prefill that the vote comes from."""

from dataclasses import dataclass, replace

import numpy as np

from verifier.engine.interface import Request, Sampling, Scores
from verifier.files import read_json
from verifier.models.profiles import ModelProfile
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.values import Values
from verifier.task.assessment.bounds import Bounds, load_bounds
from verifier.task.assessment.claim import MAX_INPUT_BYTES, Claim
from verifier.task.assessment.doubt import doubtful
from verifier.task.assessment.ending import length_finding, with_open_end
from verifier.task.assessment.logprobs import (
    MIN_WIDTH,
    Errors,
    claims_finding,
    fitted_temperature,
    measure,
    measure_as_sampled,
    model_findings,
)
from verifier.task.assessment.obedience import request_finding, usage_findings
from verifier.task.assessment.prompt import PromptTest
from verifier.task.assessment.record import Assessment, Finding, Status, gravity
from verifier.task.assessment.sampling import Drawn, is_frozen, is_greedy, sampling_findings
from verifier.task.assessment.seed.finding import SeedTest
from verifier.task.assessment.servers import DEFAULT_COMPLETION_TOKENS
from verifier.task.assessment.text import text_finding
from verifier.task.data import Tokens


def _unchecked(name: str, message: str) -> Finding:
    return Finding(id=name, status=Status.UNCHECKED, message=message)


def _mildness(findings: list[Finding]) -> tuple[int, float]:
    """The raw reading comes first among those that pass, and the closest among those that do not."""
    return (worst := gravity(findings)), (findings[0].statistic or 0.0) if worst else 0.0


@dataclass(frozen=True, repr=False)
class Examined:
    """A claim with the findings that need no model. It has let go of the input and the text."""

    claim: Claim
    findings: tuple[Finding, ...]

    def scored_values(self, scores: Scores) -> tuple[Values | None, int]:
        """The claimed rows that we scored, and the first one's position: 1 after an empty prompt."""
        values, first = self.claim.values, len(self.claim.generated) - len(scores.logprob)
        return (values.rows(slice(first, None)) if values is not None and first else values), first

    def drawn(self, scores: Scores | None, bounds: Bounds) -> Drawn | None:
        claim = self.claim
        if not (claim.sampling and scores and scores.draws):
            return None
        claimed, first = self.scored_values(scores)
        defaults = claim.leeway.defaults if claim.leeway else ()
        return Drawn(claim.sampling, scores, scores.draws, claimed, bounds, first, claim.leeway, defaults)

    def readings(self, scores: Scores | None) -> list[Errors]:
        """The errors of the logprobs as raw ones, and then in each other sense that a server may mean."""
        claimed, first = self.scored_values(scores) if scores else (None, 0)
        if not (scores and claimed and claimed.finite.any()):
            return []
        listing = self.claim.listing and self.claim.listing.from_row(first)
        readings = [measure(claimed, scores, first, listing)]
        if (drawn := self.drawn(scores, Bounds())) and drawn.leeway:
            temperatures = [1.0 if is_frozen(x) else x.temperature for x in (drawn.sampling, *drawn.defaults)]
            if not drawn.leeway.states_temperature:
                temperatures.append(fitted_temperature(drawn, listing))
            readings += (measure_as_sampled(drawn, listing, x) for x in dict.fromkeys(temperatures))
        return readings

    def errors(self, scores: Scores | None) -> Errors | None:
        """Under the reading that fits best."""
        return min(self.readings(scores), key=lambda x: x.centred.sum() + x.level.sum(), default=None)


class Assessor:
    """Total: whatever a Worker committed or a user sent, it gives an Assessment."""

    def __init__(self, tokenizer: Tokenizer, model: ModelProfile | None = None) -> None:
        """The bounds are those in the Profile's folder. Without any, no statistic can reject."""
        self.tokenizer = tokenizer
        self.bounds = load_bounds(model) if model else Bounds()
        self.prompt_test = PromptTest(tokenizer)
        self.generation_config = read_json(tokenizer.folder / "generation_config.json", optional=True)
        self._top_k = model.profile.required_top_k if model else MIN_WIDTH
        config = read_json(tokenizer.folder / "config.json", optional=True)
        config = config.get("text_config", config)
        self._vocab_size = config.get("vocab_size", 2**32)
        self._context_length = config.get("max_position_embeddings", 0)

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
        """None stands for what was not served. `worker` may be given although the request did not have it."""
        return self.conclude(self.examine(Claim.of_task(tokens, worker, input, output, committed)), scores)

    def claim_request(self, request: Request | None, claim: Claim, vocab_size: int) -> Request | None:
        """The request, asking also for what the assessment needs. That changes no value."""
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
            prompt = self.prompt_test.of_claim(claim)
        findings = (
            text_finding(claim, self.tokenizer),
            prompt,
            length_finding(claim, self.tokenizer, self._length_caps(claim)),
            request_finding(claim, self.tokenizer),
            *usage_findings(claim),
        )
        return Examined(replace(claim, input=None, text=None, message=None), findings)

    def _length_caps(self, claim: Claim) -> list[int]:
        caps = [self.generation_config.get("max_new_tokens"), self._context_length - len(claim.prompt)]
        is_open_completion = claim.leeway and claim.max_tokens is None and not claim.message
        return [*filter(None, caps), *([DEFAULT_COMPLETION_TOKENS] if is_open_completion else [])]

    def _worker_defaults(self, sampling: Sampling) -> tuple[Sampling, ...]:
        """With no top-k in the order, the reference Worker takes the Profile's K or the model's own."""
        widths = (self._top_k, self.generation_config.get("top_k")) if not sampling.top_k else ()
        return tuple(replace(sampling, top_k=k) for k in widths if isinstance(k, int) and k > 0)

    def _drawn(self, examined: Examined, scores: Scores | None, bounds: Bounds) -> Drawn | None:
        claim, drawn = examined.claim, examined.drawn(scores, bounds)
        if drawn is None:
            return None
        defaults = drawn.defaults if claim.from_server else self._worker_defaults(drawn.sampling)
        flags = doubtful(claim, drawn.scores, self.tokenizer, bounds.logit_gap)
        return replace(drawn, defaults=defaults, doubtful=flags)

    def reads_as_raw(self, examined: Examined, scores: Scores | None) -> bool:
        """False where only another reading of the logprobs, such as after temperature, explains them."""
        if not examined.claim.leeway:
            return True
        found = [gravity(model_findings(x, self.bounds, may_reject=True)) for x in examined.readings(scores)]
        return not found or found[0] == min(found)

    def conclude(self, examined: Examined, scores: Scores | None, bounds: Bounds | None = None) -> Assessment:
        """`bounds` stand in for our own, as they do in cross-validation."""
        claim, bounds = examined.claim, bounds or self.bounds
        # A grammar changes both the draws and, in vLLM, the logprobs, and we cannot follow it.
        is_followed = not (claim.is_constrained or claim.is_guess)
        may_reject = bool(bounds.fit) and is_followed
        findings = list(examined.findings)
        if scores and claim.recovery.has_open_end:
            findings = [
                with_open_end(f, claim, scores, self.tokenizer, bounds.logit_gap) if f.id == "length" else f
                for f in findings
            ]
        evidence: dict[str, object] = {}
        if drawn := self._drawn(examined, scores, bounds):
            findings += (tested := sampling_findings(drawn, may_reject=may_reject))
            if not is_greedy(drawn.sampling) and is_followed:
                evidence = {f"{f.id}_evidence": f.statistic for f in tested if f.id != "excluded"}
                evidence["draw"] = None if claim.seed is None else claim.digest(with_answer=True)[:4].hex()
            # The seed's replay allows for any truncation, but not for another temperature.
            is_sure = is_followed and all(x.temperature == drawn.sampling.temperature for x in drawn.defaults)
            # One wrong guess could put the rest of the tokens out of step with the seed's noise.
            is_sure &= claim.recovery.guessed is None or is_greedy(drawn.sampling)
            replayed = SeedTest(drawn, claim, self._vocab_size, drawn.doubtful, is_sure)
            findings.append(replayed.finding())
            evidence["exactness"] = replayed.exactness()
        else:
            absent = "this engine cannot follow the settings" if scores else "no token was scored"
            absent = absent if claim.sampling else "the sampling settings are not stated"
            findings += _unchecked("sampling", absent), _unchecked("seed", absent)
        if claim.values is None:
            findings.append(_unchecked("claims", "no claimed logprobs are available"))
        else:
            width = min(self._top_k, MIN_WIDTH)
            findings.append(claims_finding(claim.values, claim.listing, width, self._vocab_size))
        if readings := examined.readings(scores):
            findings += min(
                (model_findings(x, bounds, may_reject=may_reject) for x in readings), key=_mildness
            )
        else:
            findings.append(_unchecked("model", "there is no logprob to compare"))
        signed = Finding(id="commitment", status=Status.PASS, message="the Worker signed all of this")
        findings.append(signed if claim.committed else _unchecked("commitment", "no signature was checked"))
        return Assessment.of(findings, calibrated=bool(bounds.fit), **evidence)
