"""Are the claimed logprobs this model's? All K of them count, at the ids that the Worker listed."""

from dataclasses import dataclass, replace

import numpy as np

from verifier.engine.interface import Scores
from verifier.protocol.comparison import shared_tokens
from verifier.protocol.layouts import Array
from verifier.protocol.values import SCALE, Values, to_fixed_point
from verifier.task.assessment.bounds import Bounds, Limit
from verifier.task.assessment.record import Finding, Status, few, graded, worst

OPENING = 16  # positions. Another prompt shows most in these, and fades as the output grows
POSITION_CAP = 1.0  # nats: the most that one position adds to a mean
SPREAD_SCALE = 16.0  # honest error doubles where our best and our K-th logprob lie this many nats apart
ROUNDING = 0.05  # of a probability, for servers that report logprobs in 16 bits

SUBJECTS = {
    "model": "the claimed top-K logprobs",
    "opening": "the claimed logprobs of the first tokens",
    "level": "the levels of the claimed logprobs",
    "spike": "the claimed logprobs at the worst position",
}


@dataclass(frozen=True, repr=False)
class Errors:
    """How far the claims are from our logprobs, in nats, at each position where both exist."""

    positions: Array
    centred: Array  # mean absolute difference over the list, less the list's own mean difference
    level: Array  # what centring hides: the emitted token's difference, or that of the sorted lists

    def series(self) -> dict[str, Array]:
        return {
            "model": self.centred,
            "opening": self.centred[:OPENING],
            "level": self.level,
            "spike": np.maximum(self.centred, self.level),
        }


def statistic(name: str, series: Array) -> float:
    """Honest large models spike, so a mean leaves out up to three positions and caps the rest."""
    if name == "spike":
        return float(series.max())
    kept = max(1, len(series) - min(3, -(-len(series) // 8)))
    return float(np.minimum(np.sort(series)[:kept], POSITION_CAP).mean())


def ours_at(claimed: Values, scores: Scores) -> Array:
    """[n, W]. Without probes, a token outside our list gets the value that best suits the Worker."""
    if scores.probe_logprob is not None and scores.probe_logprob.shape == claimed.top_ids.shape:
        return scores.probe_logprob
    ours: Array = np.minimum(claimed.top_logprob_fp / SCALE, scores.top_logprob[:, -1:])
    row, theirs, own = shared_tokens(claimed.top_ids, scores.top_ids)
    ours[row, theirs] = scores.top_logprob[row, own]
    return ours


def before_temperature(claimed: Values, scores: Scores, temperature: float) -> Values:
    """Logprobs taken after temperature, as raw ones. Our own two normalisers stand in for the Worker's."""
    assert scores.draws
    shift = scores.logprob - temperature * scores.draws.logprob.astype(float)
    return replace(
        claimed,
        logprob_fp=to_fixed_point(temperature * (claimed.logprob_fp / SCALE) + shift),
        top_logprob_fp=to_fixed_point(temperature * (claimed.top_logprob_fp / SCALE) + shift[:, None]),
    )


def measure(claimed: Values, scores: Scores, first: int = 0) -> Errors:
    """`claimed` has the rows of `scores`, which begin at output position `first`."""
    listed, width = claimed.top_logprob_fp / SCALE, claimed.top_k
    level = np.abs(claimed.logprob_fp / SCALE - scores.logprob)
    centred = np.zeros(len(claimed))
    if width:
        difference = listed - ours_at(claimed, scores).clip(min=-1e9)
        centred = np.abs(difference - difference.mean(axis=1, keepdims=True)).mean(axis=1)
        ranked = np.sort(listed, axis=1)[:, ::-1] - scores.top_logprob[:, :width]
        level = np.maximum(level, np.abs(ranked).mean(axis=1))
    expected = 1 + (scores.top_logprob[:, 0] - scores.top_logprob[:, -1]) / SPREAD_SCALE
    rows = np.flatnonzero(claimed.finite)
    return Errors(rows + first, (centred / expected)[rows], (level / expected)[rows])


def model_findings(errors: Errors, bounds: Bounds, *, may_reject: bool) -> list[Finding]:
    findings = []
    for name, series in errors.series().items():
        limit: Limit = getattr(bounds, name)
        count = len(series)
        widening = 1.0 if name == "spike" else max(1.0, OPENING / count) ** 0.4  # a short mean is noisier
        can_reject = may_reject and count > 1 and name != "spike"
        findings.append(
            graded(
                name,
                statistic(name, series),
                limit.review * widening,
                limit.reject * widening if limit.reject and can_reject else None,
                errors.positions[worst(series)],
                passes=f"{SUBJECTS[name]} are within honest noise of ours",
                otherwise=f"{SUBJECTS[name]} are further from ours than honest noise explains",
            )
        )
    return findings


def claims_finding(claimed: Values, width: int, vocab_size: int) -> Finding:
    """Whether the rows are complete, and could have come from any softmax."""
    listed, own = claimed.top_logprob_fp / SCALE, claimed.logprob_fp / SCALE
    is_emitted = claimed.top_ids == claimed.token_ids[:, None]
    unlisted = np.where(is_emitted.any(axis=1), -np.inf, own)
    mass = np.exp(listed.clip(max=1)).sum(axis=1) + np.exp(unlisted.clip(max=1))
    impossible = claimed.finite & (
        (mass > 1 + ROUNDING)
        | (np.maximum(own, listed.max(axis=1, initial=-np.inf)) > 1e-3)
        | (is_emitted & (np.abs(listed - own[:, None]) > ROUNDING)).any(axis=1)
        | (claimed.top_ids >= vocab_size).any(axis=1)
    )
    wrong = np.flatnonzero(impossible if impossible.any() else ~claimed.finite)
    if impossible.any():
        status = Status.FAIL if len(wrong) > 1 else Status.REVIEW
        message = "some rows could come from no softmax over this vocabulary"
    elif len(wrong):
        status, message = Status.REVIEW, "some rows are missing, incomplete, inconsistent or not finite"
    elif claimed.top_k < width:
        status, message = Status.UNCHECKED, f"the rows list {claimed.top_k} tokens, and E3 needs {width}"
    else:
        status, message = Status.PASS, "every position has a full row of possible logprobs"
    return Finding(
        id="claims", status=status, message=message, statistic=len(wrong), bound=0, worst_positions=few(wrong)
    )
