"""Between the protocol's values and the engine's requests and scores."""

import numpy as np

from verifier.engine.interface import Ids, Request, Scores
from verifier.protocol.values import Values


def scoring_request(prompt: Ids, generated: Ids, top_k: int) -> Request | None:
    """None when there is nothing to score.

    With an empty prompt no logits predict the first token, so it serves as the prompt and its own
    value is missing, as with the reference. Refusing the Task instead would get us jailed alone.
    """
    if not len(prompt):
        prompt, generated = generated[:1], generated[1:]
    return Request(prompt, generated, top_k) if len(generated) else None


def own_values(generated: Ids, scores: Scores | None, top_k: int) -> Values:
    values = Values.all_missing(generated, top_k)
    if scores is None:
        return values
    count = len(scores.logprob)
    scored = Values.from_logprobs(
        generated[-count:],
        scores.logprob,
        scores.rank,
        scores.top_ids,
        scores.top_logprob,
        np.zeros(count, bool),
    )
    for name, array in values.arrays().items():
        array[-count:] = getattr(scored, name)
    return values
