"""A result token by token, worst positions first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from verifier.audit.evidence import Exhibit
from verifier.audit.text import find_tokenizer
from verifier.errors import BadInput
from verifier.models.tokenizer import Tokenizer
from verifier.protocol.comparison import Comparison
from verifier.protocol.layouts import Array
from verifier.protocol.values import Values

_CONTEXT_TOKENS = 6


def worst_first(leaves: Comparison) -> Array:
    """Positions that could not be compared, since one alone prevents a PASS; then by difference."""
    return np.lexsort((~leaves.abs_diff_fp, leaves.finite))


def _token(token_id: int, tokenizer: Tokenizer | None) -> dict[str, Any]:
    return {"token_id": token_id} | ({"text": tokenizer.decode([token_id])} if tokenizer else {})


def _side(values: Values, position: int, top_k: bool, tokenizer: Tokenizer | None) -> dict[str, Any]:
    if not values.finite[position]:
        return {"state": "missing" if values.missing[position] else "non-finite"}
    side = {
        "state": "normal",
        "logprob_fp": int(values.logprob_fp[position]),
        "rank": int(values.rank[position]),
    }
    if top_k:
        listed = zip(values.top_ids[position].tolist(), values.top_logprob_fp[position].tolist(), strict=True)
        side["top"] = [_token(token, tokenizer) | {"logprob_fp": logprob} for token, logprob in listed]
    return side


def trace(
    exhibit: Exhibit,
    *,
    limit: int = 20,
    positions: Sequence[int] = (),
    in_order: bool = False,
    show_text: bool = False,
    top_k: bool = False,
) -> dict[str, Any]:
    """A `limit` of 0 shows every position. Numbers that end in `_fp` are millionths."""
    if top_k and not show_text:
        raise BadInput("the top-k lists give the output away, so they come only with the text")
    leaves, receipt = exhibit.comparison, exhibit.receipt
    if outside := [position for position in positions if not 0 <= position < len(leaves)]:
        raise BadInput(
            f"there is no position {outside[0]}: the result has {len(leaves):,} tokens, counted from 0"
        )
    order = np.arange(len(leaves)) if in_order else worst_first(leaves)
    tokenizer = find_tokenizer(exhibit) if show_text else None
    numbers = {
        "abs_diff_fp": leaves.abs_diff_fp,
        "rank_delta": leaves.rank_delta,
        "jaccard_fp": leaves.jaccard_fp,
        "union_js_fp": leaves.union_js_fp,
    }
    unseen = Values.all_missing(leaves.token_ids, leaves.top_k)
    worker, rows = exhibit.worker if receipt.uncompared is None else unseen, []
    for position in positions or order[: limit or None].tolist():
        row: dict[str, Any] = {"position": position}
        if show_text:
            row |= _token(int(leaves.token_ids[position]), tokenizer)
        if tokenizer:
            row["before"] = tokenizer.decode(leaves.token_ids[max(position - _CONTEXT_TOKENS, 0) : position])
        for name, array in numbers.items():
            row[name] = int(array[position]) if array is not None and leaves.finite[position] else None
        row["worker"] = _side(worker, position, top_k, tokenizer)
        row["verifier"] = _side(exhibit.ours, position, top_k, tokenizer)
        rows.append(row)
    return {
        "task_id": receipt.task_id.hex(),
        "verdict": receipt.verdict.value,
        "uncompared": receipt.uncompared,
        "tokens": len(leaves),
        "positions": rows,
    }
