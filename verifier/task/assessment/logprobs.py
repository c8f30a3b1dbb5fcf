"""Are the claimed logprobs this model's? All K of them count, at the ids that the Worker listed."""

from dataclasses import dataclass, replace

import numpy as np

from verifier.engine.interface import Scores
from verifier.protocol.comparison import shared_tokens
from verifier.protocol.layouts import Array
from verifier.protocol.values import SCALE, Values, to_fixed_point
from verifier.task.assessment.bounds import Bounds, Limit
from verifier.task.assessment.claim import Listing
from verifier.task.assessment.record import Finding, Status, few, graded, worst
from verifier.task.assessment.sampling import Drawn, is_frozen, is_greedy

OPENING = 16  # positions. Another prompt shows most in these, and fades as the output grows
POSITION_CAP = 1.0  # nats: the most that one position adds to a mean
SPREAD_SCALE = 16.0  # honest error doubles where our best and our K-th logprob lie this many nats apart
MIN_WIDTH = 5  # listed tokens at a position, for approval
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


def _mean(numbers: Array, counted: Array) -> Array:
    mean: Array = (numbers * counted).sum(axis=1) / np.maximum(counted.sum(axis=1), 1)
    return mean


def _counted(claimed: Values, listing: Listing | None) -> tuple[Array, Array]:
    """Which entries to compare by token, and which by rank."""
    if listing is None:
        return (np.ones(claimed.top_ids.shape, bool),) * 2
    # A short row may lack any entry but its best. vLLM puts the emitted token in the place of the last.
    by_rank = listing.present & (listing.present[:, -1:] | (np.arange(claimed.top_k) == 0))
    by_rank[:, -1:] &= claimed.top_ids[:, -1:] != claimed.token_ids[:, None]
    return listing.named, by_rank


def measure(claimed: Values, scores: Scores, first: int = 0, listing: Listing | None = None) -> Errors:
    """`claimed` and `listing` have the rows of `scores`, which begin at output position `first`."""
    listed, width = claimed.top_logprob_fp / SCALE, claimed.top_k
    level = np.abs(claimed.logprob_fp / SCALE - scores.logprob)
    centred = np.zeros(len(claimed))
    if width:
        by_token, by_rank = _counted(claimed, listing)
        difference = listed - ours_at(claimed, scores).clip(min=-1e9)
        centred = _mean(np.abs(difference - _mean(difference, by_token)[:, None]), by_token)
        ranked = np.sort(listed, axis=1)[:, ::-1] - scores.top_logprob[:, :width]
        level = np.maximum(level, _mean(np.abs(ranked), by_rank))
    expected = 1 + (scores.top_logprob[:, 0] - scores.top_logprob[:, -1]) / SPREAD_SCALE
    rows = np.flatnonzero(claimed.finite)
    return Errors(rows + first, (centred / expected)[rows], (level / expected)[rows])


def _normalisers(drawn: Drawn, listed: Array, temperature: float) -> tuple[Array, Array]:
    """The least and the most by which a sampler's best logprob may lie below zero, at this temperature.

    `listed` counts each row's tokens. Whatever the truncation, the sampler kept at least those.
    """
    draws, sampling = drawn.draws, drawn.sampling
    described = 1.0 if is_frozen(sampling) else sampling.temperature
    whole = -(draws.logprob + draws.gap / described).astype(float)
    most = whole if temperature <= described else np.full(len(whole), np.inf)
    may_cut = is_greedy(sampling) or any(
        x.top_k or x.min_p or x.top_p < 1 for x in (sampling, *drawn.defaults)
    )
    if temperature == described and not may_cut:
        return whole, whole
    is_kept = np.arange(draws.top_gap.shape[1]) < np.maximum(listed, 1)[:, None]
    return np.log((np.exp(-draws.top_gap.astype(float) / temperature) * is_kept).sum(axis=1)), most


def fitted_temperature(drawn: Drawn, listing: Listing | None) -> float:
    """The one at which our logits would give the claimed lists, for a request that states none."""
    claimed = drawn.claimed
    if claimed is None or listing is None or claimed.top_k < MIN_WIDTH:
        return 1.0
    counted = listing.named & claimed.finite[:, None]
    theirs, ours = (
        (x - _mean(x, counted)[:, None]) * counted
        for x in (claimed.top_logprob_fp / SCALE, ours_at(claimed, drawn.scores).clip(min=-1e9))
    )
    return float(np.clip((ours * ours).sum() / max((ours * theirs).sum(), 1e-9), 0.05, 2))


def measure_as_sampled(drawn: Drawn, listing: Listing | None, temperature: float) -> Errors:
    """For logprobs that a server took after bias, penalties, temperature and perhaps truncation.

    Both sides go back to the scale of the logits, where the bounds hold, with our best token at zero.
    """
    claimed, scores, draws = drawn.claimed, drawn.scores, drawn.draws
    assert claimed is not None
    has_probes = scores.probe_logprob is not None and not drawn.sampling.moves_logits
    probes = scores.probe_logprob - scores.top_logprob[:, :1] if has_probes else None  # type: ignore[operator]
    ours = Scores(-draws.gap, scores.rank, draws.top_ids, -draws.top_gap, probes)
    own, listed = (temperature * (x / SCALE) for x in (claimed.logprob_fp, claimed.top_logprob_fp))
    counts = listing.present.sum(axis=1) if listing else np.full(len(own), claimed.top_k)
    least, most = (temperature * x for x in _normalisers(drawn, counts, temperature))
    # The normaliser that suits the server best, of those that are possible.
    best = np.maximum(own, listed.max(axis=1, initial=-np.inf))
    shift = np.clip(-best, least, np.maximum(least, most))
    theirs = replace(
        claimed,
        logprob_fp=to_fixed_point(own + shift),
        top_logprob_fp=to_fixed_point(listed + shift[:, None]),
    )
    return measure(theirs, ours, drawn.first, listing)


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


def _thinness(claimed: Values, listing: Listing | None, width: int) -> str | None:
    """Why the rows, although sound, are too little for approval."""
    if claimed.top_k < width:
        return f"the rows list {claimed.top_k} tokens, and approval needs {width}"
    if listing and 4 * claimed.finite.sum() < len(claimed) - 1:
        return "most positions have no row"
    if listing and listing.named[claimed.finite].sum() < (width - 1) * claimed.finite.sum():
        return (
            "too few of the listed tokens can be compared: they underflowed, were cut, or have unclear names"
        )
    return None


def claims_finding(claimed: Values, listing: Listing | None, width: int, vocab_size: int) -> Finding:
    """Whether the rows are complete, and could have come from any softmax."""
    listed, own = claimed.top_logprob_fp / SCALE, claimed.logprob_fp / SCALE
    named = listing.named if listing else True
    is_emitted = claimed.top_ids == claimed.token_ids[:, None]
    unlisted = np.where(is_emitted.any(axis=1), -np.inf, own)
    mass = np.exp(listed.clip(max=1)).sum(axis=1) + np.exp(unlisted.clip(max=1))
    impossible = claimed.finite & (
        (mass > 1 + ROUNDING)
        | (np.maximum(own, listed.max(axis=1, initial=-np.inf)) > 1e-3)
        | (is_emitted & (np.abs(listed - own[:, None]) > ROUNDING)).any(axis=1)
        | ((claimed.top_ids >= vocab_size) & named).any(axis=1)
    )
    wrong = np.flatnonzero(
        impossible if impossible.any() else ~claimed.finite & (~listing.silent if listing else True)
    )
    if impossible.any():
        status = Status.FAIL if len(wrong) > 1 else Status.REVIEW
        message = "some rows could come from no softmax over this vocabulary"
    elif len(wrong):
        status, message = Status.REVIEW, "some rows are missing, incomplete, inconsistent or not finite"
    elif thin := _thinness(claimed, listing, width):
        status, message = Status.UNCHECKED, thin
    else:
        status, message = Status.PASS, "the rows are complete, and hold possible logprobs"
    return Finding(
        id="claims", status=status, message=message, statistic=len(wrong), bound=0, worst_positions=few(wrong)
    )
