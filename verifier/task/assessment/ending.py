"""Did the generation end as it says?"""

from collections.abc import Collection

import numpy as np

from verifier.engine.interface import Scores
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import FinishReason, finish_reason_fits
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.record import Finding, Status, few
from verifier.task.assessment.sampling import is_greedy

SAMPLED_END = 7.0  # nats behind our best token, past which a sampler would hardly have stopped


def _count(claim: Claim) -> int:
    """Where tokens may be missing from those that we recovered, `usage` knows better."""
    count, billed, recovery = len(claim.emitted), claim.usage and claim.usage.generated, claim.recovery
    return (
        billed if billed and (not recovery.is_output_sure or 0 < billed - count <= recovery.unseen) else count
    )


def _at_the_limit(claim: Claim, caps: Collection[int]) -> tuple[Status, str]:
    if _count(claim) in caps:
        status = Status.PASS if claim.from_server else Status.REVIEW
        return status, "it ended at the model's own limit on length"
    if claim.max_tokens is None:
        return Status.UNCHECKED, "it ended at a token limit that the request does not state"
    if claim.from_server:
        return Status.REVIEW, "it ended short of the request's limit, perhaps at one of the server's own"
    return Status.FAIL, "the tokens do not fit the finish reason MAX_OUTPUT_TOKENS"


def _ending(claim: Claim, tokenizer: Tokenizer, caps: Collection[int]) -> tuple[Status, str]:
    reason, ids, limit, count = claim.finish_reason, claim.emitted, claim.max_tokens, _count(claim)
    if limit is not None and count > limit:
        return Status.FAIL, f"there are {count:,} tokens, but the order allows {limit:,}"
    if reason is None:
        return Status.UNCHECKED, "no finish reason is stated"
    if claim.recovery.has_open_end:
        return Status.REVIEW, "it says that it stopped, but no end is shown and the model would have gone on"
    if reason == FinishReason.MAX_OUTPUT_TOKENS:
        if count != limit:
            return _at_the_limit(claim, caps)
    elif not (
        any(stop in tokenizer.decode(ids) for stop in claim.stop_sequences)
        if reason == FinishReason.STOP_SEQUENCE
        else finish_reason_fits(
            reason, ids, limit or count + 1, claim.stop_token_ids, tokenizer.end_token_ids
        )
    ):
        # A server may leave out the end token or the stop string. A Worker commits to them.
        may_omit = claim.from_server and reason != FinishReason.MAX_OUTPUT_DURATION
        return (
            Status.REVIEW if may_omit else Status.FAIL,
            f"the tokens do not fit the finish reason {reason.name}",
        )
    if reason in (FinishReason.USER_STOP, FinishReason.MAX_OUTPUT_DURATION):
        return Status.PASS, f"the tokens fit {reason.name}, although they cannot confirm it"
    return Status.PASS, "the finish reason fits the tokens, and nothing follows an end token"


def length_finding(claim: Claim, tokenizer: Tokenizer, caps: Collection[int]) -> Finding:
    """`caps` are the lengths at which a server may stop of its own accord."""
    ends = (*(() if claim.ignores_eos else tokenizer.eos_token_ids), *claim.stop_token_ids)
    ids, guessed = claim.emitted, claim.recovery.guessed
    is_end = np.isin(ids, ends) & (True if guessed is None else ~guessed[: len(ids)])
    early = np.flatnonzero(is_end[:-1])
    status, message = (
        (Status.FAIL, "tokens follow an end token") if len(early) else _ending(claim, tokenizer, caps)
    )
    if status == Status.FAIL and not claim.recovery.is_output_sure:
        status = Status.REVIEW
    overrun = len(ids) - 1 - int(early[0]) if len(early) else 0
    return Finding(
        id="length", status=status, message=message, statistic=overrun, bound=0, worst_positions=few(early)
    )


def with_open_end(
    finding: Finding, claim: Claim, scores: Scores, tokenizer: Tokenizer, noise: float
) -> Finding:
    """A server that shows no end token is believed if our model could have ended there too."""
    if finding.status != Status.REVIEW or len(claim.emitted) > (claim.max_tokens or len(claim.emitted)):
        return finding
    reach = noise if claim.sampling and is_greedy(claim.sampling) else SAMPLED_END
    near = scores.top_ids[-1][scores.top_logprob[-1] >= scores.top_logprob[-1, 0] - reach].tolist()
    stops = [stop.encode() for stop in claim.stop_sequences if stop]
    for id in near:
        piece = tokenizer.vocabulary[id]
        begins_a_stop = any(
            stop.startswith(piece[at:]) or stop in piece for stop in stops for at in range(len(piece))
        )
        if begins_a_stop or id in (*tokenizer.end_token_ids, *claim.stop_token_ids):
            return finding.replace(
                status=Status.PASS, message="no end is shown, but the model would end there too"
            )
    return finding
