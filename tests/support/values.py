"""Values for tests: from the golden vectors' notation, and at random."""

import numpy as np

from verifier.protocol.values import Values


def values_from_rows(rows, top_k):
    """Rows of (token id, logprob, rank, [(id, logprob), ...], missing, finite), in fixed point."""
    values = Values.all_missing([row[0] for row in rows], top_k)
    for position, (_, logprob, rank, top, missing, finite) in enumerate(rows):
        values.logprob_fp[position], values.rank[position] = logprob, rank
        values.missing[position], values.finite[position] = missing, finite
        for place, (token, listed) in enumerate(top):
            values.top_ids[position, place], values.top_logprob_fp[position, place] = token, listed
    return values


def random_values(seed, token_ids, top_k, *, blank=0.0, hostile=False, vocab_size=64):
    """`blank` is the share of rows with no value. Hostile logprobs span all of int64."""
    random = np.random.default_rng(seed)
    count = len(token_ids)
    logprobs = -np.sort(random.integers(0, 12_000_000, (count, top_k + 1)), axis=1)
    if hostile:
        extremes = [-(2**63), 2**63 - 1, 0, 1, -745_000_000, -746_000_000, 709_000_000, 710_000_000]
        logprobs = np.where(
            random.random(logprobs.shape) < 0.7, random.choice(extremes, (count, 1)), logprobs
        )
    finite = random.random(count) >= blank
    ids = random.random((count, vocab_size)).argsort(axis=1)[:, :top_k]
    return Values(
        token_ids=np.asarray(token_ids, np.uint32),
        logprob_fp=logprobs[:, 0] * finite,
        rank=(random.integers(0, top_k + 1, count) * finite).astype(np.uint32),
        top_ids=(ids * finite[:, None]).astype(np.uint32),
        top_logprob_fp=logprobs[:, 1:] * finite[:, None],
        missing=~finite & (random.random(count) < 0.5),
        finite=finite,
    )
