"""Do the tokens account for everything that was delivered, and was all that they spell delivered?"""

from collections.abc import Iterator

from verifier.models.tokenizer import Tokenizer
from verifier.protocol.generation import FinishReason
from verifier.task.assessment import servers
from verifier.task.assessment.calls import around_calls, has_call_markup
from verifier.task.assessment.claim import Claim, Message
from verifier.task.assessment.prompt import plain
from verifier.task.assessment.record import Finding, Status

Outcome = tuple[Status, str]
DECODED = Status.PASS, "the text is the decode of the generated tokens"
ALTERED = Status.FAIL, "the text is not the decode of the generated tokens"


def _as_served(claim: Claim, tokenizer: Tokenizer) -> set[str]:
    """A server may skip special tokens, and leave out a stop token or a stop sequence."""
    ids = claim.emitted.tolist()
    bodies = (
        [ids, ids[:-1]] if ids and ids[-1] in (*tokenizer.end_token_ids, *claim.stop_token_ids) else [ids]
    )
    texts = {
        tokenizer.backend.decode(body, skip_special_tokens=skip) for body in bodies for skip in (False, True)
    }
    cuts = ((text, stop) for text in texts for stop in claim.stop_sequences if stop and stop in text)
    texts |= {cut for text, stop in cuts for cut in _cut_at(text, stop)}
    return set(map(trimmed, texts))


def _cut_at(text: str, stop: str) -> tuple[str, ...]:
    return text.partition(stop)[0], text.partition(stop)[0] + stop, text.rpartition(stop)[0]


def trimmed(text: str) -> str:
    """Servers differ in what they write for a broken character, and in white space at either end."""
    return text.replace("\ufffd", "").strip()


def reasoning_splits(text: str) -> Iterator[tuple[str, str]]:
    """The reasoning and the rest, under each pair of marks that the text has."""
    for opening, closing in servers.REASONING_MARKS:
        if closing in text or text.startswith(opening):
            reasoning, _, rest = text.removeprefix(opening).partition(closing)
            yield reasoning.strip(), rest.strip()


def _after_reasoning(claim: Claim, message: Message, rest: str, tokenizer: Tokenizer) -> Outcome:
    text = trimmed(claim.text or "")
    if not message.calls:
        if text == rest:
            return DECODED
        is_dropped = has_call_markup(rest) and rest.startswith(text) and not has_call_markup(text)
        return (
            (Status.REVIEW, "the tokens hold a tool call that was not delivered") if is_dropped else ALTERED
        )
    beside = around_calls(rest, message.calls, tokenizer.vocabulary.markup, claim.rules.tool_name)
    if beside is not None and "".join(beside.split()) == "".join(text.split()):
        return Status.PASS, "the text and the tool calls are exactly those in the tokens"
    if not all(word in rest for word in set(text.split())):
        return ALTERED
    if beside is None:
        return Status.REVIEW, "a tool call is not the one in the tokens, or is in a form that we cannot read"
    return Status.REVIEW, "the tokens hold more beside the tool calls than was delivered"


def _outcomes(claim: Claim, message: Message, whole: str, tokenizer: Tokenizer) -> Iterator[Outcome]:
    """One for each way in which a server could have parsed `whole`."""
    delivered, splits = trimmed(message.reasoning), list(reasoning_splits(whole))
    if not delivered:
        yield _after_reasoning(claim, message, whole, tokenizer)
    if not splits and _is_in_reasoning(claim, tokenizer):
        splits = [(whole, "")]
    for reasoning, rest in splits:
        outcome = _after_reasoning(claim, message, rest, tokenizer)
        if reasoning == delivered or (message.hides_reasoning and not delivered) or outcome[0] == Status.FAIL:
            yield outcome
        else:
            yield Status.REVIEW, f"the reasoning in the tokens was {'altered' if delivered else 'withheld'}"
    if not splits and (delivered or message.hides_reasoning):
        before, found, rest = whole.partition(delivered) if delivered else ("", "", whole)
        marks = tokenizer.vocabulary.markup
        closing = max(filter(rest.lstrip().startswith, marks), key=len, default=None)
        if found and closing and before.strip() in ("", *marks):  # marks that only the tokenizer knows
            yield _after_reasoning(claim, message, rest.lstrip().removeprefix(closing).strip(), tokenizer)
        is_there = trimmed(claim.text or "") in whole
        yield (
            (Status.REVIEW, "the reasoning is not in the tokens in a form that we can read")
            if is_there
            else ALTERED
        )


def _is_in_reasoning(claim: Claim, tokenizer: Tokenizer) -> bool:
    """Whether the prompt leaves the model inside its reasoning."""
    ending = tokenizer.decode(claim.prompt[-16:]).rstrip()
    return ending.endswith(tuple(opening for opening, _ in servers.REASONING_MARKS))


def _outcome(claim: Claim, tokenizer: Tokenizer) -> Outcome:
    if claim.text is None:
        return Status.UNCHECKED, "the output's text is not available"
    message = claim.message
    if not (message and (message.calls or message.reasoning.strip())):
        if claim.text == tokenizer.output_text(claim.emitted):
            return DECODED
        if claim.finish_reason == FinishReason.STOP_SEQUENCE and tokenizer.decode(claim.emitted).startswith(
            tuple(claim.text + stop for stop in claim.stop_sequences if stop)
        ):
            return DECODED
        if claim.from_server and trimmed(claim.text) in _as_served(claim, tokenizer):
            return DECODED
    if not claim.from_server:
        return ALTERED
    wholes = sorted(_as_served(claim, tokenizer))
    outcomes = [x for whole in wholes for x in _outcomes(claim, message or Message(), whole, tokenizer)]
    if plain(claim.text) in map(plain, wholes):
        outcomes.append((Status.REVIEW, "the text differs from the tokens' in spacing or Unicode form"))
    return min(outcomes, key=lambda outcome: (Status.PASS, Status.REVIEW, Status.FAIL).index(outcome[0]))


def text_finding(claim: Claim, tokenizer: Tokenizer) -> Finding:
    status, message = _outcome(claim, tokenizer)
    if claim.recovery.is_foreign:
        status, message = Status.FAIL, "the server's tokens are not in this model's vocabulary"
    elif status == Status.FAIL and not claim.recovery.is_output_sure:
        status, message = Status.REVIEW, "the text is not that of the tokens that we could recover"
    return Finding(id="text", status=status, message=message)
