"""Did the server do what the request ordered, and bill for no more than it did?

A server may lack a feature or enforce only part of it, so none of this rejects.
"""

import json
from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from verifier.engine.interface import Ids
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import FinishReason
from verifier.task.assessment.calls import has_call_markup, may_hold_a_call
from verifier.task.assessment.claim import Claim
from verifier.task.assessment.record import Finding, Status
from verifier.task.assessment.rules import Undecided, fits_schema, matches
from verifier.task.assessment.text import reasoning_splits

_ENDED = FinishReason.EOS_TOKEN, FinishReason.STOP_TOKEN


def _broken_form(claim: Claim, tokenizer: Tokenizer) -> Iterator[str]:
    rules, message = claim.rules, claim.message
    is_cut = claim.finish_reason not in (*_ENDED, None)
    text = tokenizer.output_text(claim.emitted) if claim.text is None else claim.text
    texts = [text, text.strip(), *(rest for _, rest in reasoning_splits(text.strip()))]
    calls = message.calls if message else ()
    may_begin_one = is_cut and (texts[-1][:1] in "{[<" or has_call_markup(text))
    if rules.needs_call and not (calls or may_begin_one or (not message and may_hold_a_call(text))):
        yield "the request requires a tool call, and there is none"
    for name, arguments in calls:
        written = arguments if isinstance(arguments, str) else json.dumps(arguments)
        if name in rules.tool_schemas and not fits_schema(rules.tool_schemas[name], written, is_cut=is_cut):
            yield "a tool call's arguments do not fit the schema that the request forces"
    if rules.tool_name and any(call.name != rules.tool_name for call in calls):
        yield "another tool was called than the one that the request names"
    if rules.forbids_calls and calls:
        yield "a tool was called, although the request forbids it"
    if calls or rules.needs_call:
        return
    if rules.choices and not any(
        c == x or (is_cut and c.startswith(x)) for c in rules.choices for x in texts
    ):
        yield "the text is none of the request's choices"
    if rules.pattern and not any(matches(rules.pattern, x, is_cut=is_cut) for x in texts):
        yield "the text does not match the request's regular expression"
    if rules.schema is not None and not any(
        fits_schema(rules.schema, x, is_cut=is_cut) for x in set(texts[1:])
    ):
        yield "the text is not JSON of the form that the request orders"


def _runs_past_a_stop(claim: Claim, tokenizer: Tokenizer) -> bool:
    """Stop strings count neither in reasoning, for some servers, nor before `min_tokens`."""
    if not any(claim.stop_sequences):
        return False
    ids = claim.emitted[claim.min_tokens : -1].tolist()
    text = tokenizer.backend.decode(ids, skip_special_tokens=True)
    if any(stop and stop in text for stop in claim.stop_sequences):
        text = next((rest for _, rest in reasoning_splits(tokenizer.decode(ids).lstrip())), text)
    return any(stop and stop in text for stop in claim.stop_sequences)


def _holds(ids: Ids, part: list[int]) -> bool:
    return 0 < len(part) <= len(ids) and bool((sliding_window_view(ids, len(part)) == part).all(axis=1).any())


def _broken_rules(claim: Claim, tokenizer: Tokenizer) -> Iterator[str]:
    ids, rules, is_sure = claim.emitted, claim.rules, claim.recovery.is_output_sure
    if _runs_past_a_stop(claim, tokenizer):
        yield "the tokens go on past a stop string"
    if is_sure and claim.finish_reason in _ENDED and len(claim.generated) <= claim.min_tokens:
        yield "it ended before min_tokens"
    if claim.ignores_eos and claim.finish_reason == FinishReason.EOS_TOKEN:
        yield "it ended at an end token, although the request says to ignore those"
    if rules.allowed_ids and not np.isin(ids, rules.allowed_ids).all():
        yield "a token is outside allowed_token_ids"
    # vLLM bans a word's own tokens, and the model may spell it with others.
    spellings = (tokenizer.encode(space + word.strip()) for word in rules.bad_words for space in ("", " "))
    if any(_holds(ids, spelling) for spelling in spellings):
        yield "the text holds one of bad_words"
    bias = dict(claim.sampling.logit_bias) if claim.sampling else {}
    if is_sure and np.isin(ids, [id for id, amount in bias.items() if amount <= -100]).any():
        yield "a token was emitted that logit_bias forbids"
    yield from _broken_form(claim, tokenizer)


def request_finding(claim: Claim, tokenizer: Tokenizer) -> Finding:
    status, message = Status.PASS, "the answer has the form that the request orders"
    try:
        if broken := next(_broken_rules(claim, tokenizer), None):
            status, message = Status.REVIEW, broken
        elif claim.rules.unfollowed:
            status, message = Status.UNCHECKED, f"we cannot follow the request's {claim.rules.unfollowed[0]}"
    except Undecided:
        status, message = (
            Status.UNCHECKED,
            "the request's schema or pattern is malformed, or too costly to apply",
        )
    return Finding(id="request", status=status, message=message)


def usage_findings(claim: Claim) -> list[Finding]:
    """There is none without a bill. Where the prompt is ours, `prompt` speaks for its length."""
    if not (usage := claim.usage):
        return []
    recovery, prompt, count = claim.recovery, len(claim.prompt), len(claim.generated)
    status, message = Status.PASS, "the server bills no more tokens than there are"
    excess = max(0, (usage.generated or 0) - count - recovery.unseen)
    if excess:
        status = Status.REVIEW if recovery.guessed is None or excess > 2 + count // 5 else Status.UNCHECKED
        message = (
            f"the server bills {excess:,} more generated tokens than the {len(claim.emitted):,} we can find"
        )
    elif (
        usage.prompt and usage.prompt > prompt and not (recovery.is_prompt_ours or usage.fits_prompt(prompt))
    ):
        status, message = Status.REVIEW, f"the server bills {usage.prompt:,} prompt tokens for {prompt:,}"
    return [Finding(id="usage", status=status, message=message)]
