"""Is the text that of the tokens, and did the generation end as it says?"""

import json

import numpy as np

from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import FinishReason, finish_reason_fits
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.record import Finding, Status, few


def _as_served(claim: Claim, tokenizer: Tokenizer) -> set[str]:
    """A server may skip special tokens, and leave out a stop token or a stop sequence."""
    ids = claim.generated.tolist()
    bodies = (
        [ids, ids[:-1]] if ids and ids[-1] in (*tokenizer.eos_token_ids, *claim.stop_token_ids) else [ids]
    )
    texts = {
        tokenizer.backend.decode(body, skip_special_tokens=skip) for body in bodies for skip in (False, True)
    }
    texts |= {text.partition(stop)[0] for text in texts for stop in claim.stop_sequences if stop}
    return set(map(_trimmed, texts))


def _trimmed(text: str) -> str:
    """Servers differ in what they write for a broken character, and in white space at either end."""
    return text.replace("\ufffd", "").strip()


def _is_written(value: str, text: str) -> bool:
    forms = value, json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]
    return any(form in text for form in forms)


def text_finding(claim: Claim, tokenizer: Tokenizer) -> Finding:
    status, message = Status.FAIL, "the text is not the decode of the generated tokens"
    if claim.text is None:
        status, message = Status.UNCHECKED, "the output's text is not available"
    elif claim.parsed:
        whole = _trimmed(tokenizer.decode(claim.generated))
        if _trimmed(claim.text) in whole:
            status, message = Status.REVIEW, "the reasoning or a tool call is not spelled in the tokens"
            if all(_is_written(_trimmed(part), whole) for part in claim.parsed):
                status, message = Status.PASS, "the text, reasoning and tool calls are all in the tokens"
    elif claim.text == tokenizer.output_text(claim.generated) or (
        claim.from_server and _trimmed(claim.text) in _as_served(claim, tokenizer)
    ):
        status, message = Status.PASS, "the text is the decode of the generated tokens"
    return Finding(id="text", status=status, message=message)


def _ending(claim: Claim, tokenizer: Tokenizer) -> tuple[Status, str]:
    reason, ids, limit = claim.finish_reason, claim.generated, claim.max_tokens
    if limit is not None and len(ids) > limit:
        return Status.FAIL, f"there are {len(ids):,} tokens, but the order allows {limit:,}"
    if reason is None:
        return Status.UNCHECKED, "no finish reason is stated"
    if limit is None and reason == FinishReason.MAX_OUTPUT_TOKENS:
        return Status.UNCHECKED, "it ended at a token limit that the request does not state"
    fits = finish_reason_fits(
        reason, ids, limit or len(ids) + 1, claim.stop_token_ids, tokenizer.eos_token_ids
    )
    if reason == FinishReason.STOP_SEQUENCE:
        text = tokenizer.decode(ids)
        fits = any(stop in text for stop in claim.stop_sequences)
    if not fits:
        return Status.FAIL, f"the tokens do not fit the finish reason {reason.name}"
    if reason in (FinishReason.USER_STOP, FinishReason.MAX_OUTPUT_DURATION):
        return Status.PASS, f"the tokens fit {reason.name}, although they cannot confirm it"
    return Status.PASS, "the finish reason fits the tokens, and nothing follows an end token"


def length_finding(claim: Claim, tokenizer: Tokenizer) -> Finding:
    ends = (*(() if claim.ignores_eos else tokenizer.eos_token_ids), *claim.stop_token_ids)
    early = np.flatnonzero(np.isin(claim.generated[:-1], ends))
    status, message = (Status.FAIL, "tokens follow an end token") if len(early) else _ending(claim, tokenizer)
    overrun = len(claim.generated) - 1 - int(early[0]) if len(early) else 0
    return Finding(
        id="length", status=status, message=message, statistic=overrun, bound=0, worst_positions=few(early)
    )
