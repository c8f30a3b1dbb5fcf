"""What to ask of a server beyond a plain answer, and finding out which of it the server refuses."""

import re
from typing import Any

WIDE, NARROW = 20, 5  # listed tokens: OpenAI's limit for a chat, and its limit for a completion
# In the order in which they are given up: the least valuable first.
FEATURES = (
    "max_tokens",  # gives way to max_completion_tokens
    *("repetition_penalty", "min_p", "top_k", "top_p"),
    *("return_tokens_as_token_ids", "return_token_ids", "seed", "wide", "top_logprobs", "logprobs"),
)
# Each turns a default off. None narrows the draws, so a gateway that drops one accuses nobody.
NEUTRAL = {"repetition_penalty": 1.0, "min_p": 0.0, "top_k": -1, "top_p": 1.0}


class Features:
    """After a refusal, features are left out one by one. The last of them is then the one at fault."""

    def __init__(self) -> None:
        self.refused: set[str] = set()
        self._suspects: list[str] = []

    def settings(self, max_tokens: int, seed: int | None, *, is_chat: bool) -> dict[str, Any]:
        off = self.refused.union(self._suspects)
        width = 0 if "top_logprobs" in off else NARROW if "wide" in off else WIDE
        wanted = NEUTRAL | {"return_tokens_as_token_ids": True, "return_token_ids": True, "seed": seed}
        wanted |= {"logprobs": True, "top_logprobs": width or None} if is_chat else {"logprobs": width}
        if "logprobs" in off:
            off |= {"top_logprobs", "return_tokens_as_token_ids"}
        limit = {"max_completion_tokens" if "max_tokens" in off else "max_tokens": max_tokens}
        return limit | {key: value for key, value in wanted.items() if key not in off and value is not None}

    def give_up_one(self, complaint: str) -> bool:
        """One that the complaint names, if it names any. False when nothing is left to give up."""
        left = [name for name in FEATURES if name not in self.refused and name not in self._suspects]
        words = set(re.findall(r"\w+", complaint.lower()))
        words |= {"wide", "top_logprobs"} if words & {"logprobs", "top_logprobs"} else set()
        # The limit is renamed only on request, since a server that ignores the new name would have none.
        left = [name for name in left if name != "max_tokens" or "max_completion_tokens" in words]
        self._suspects += [name for name in left if name in words][:1] or left[:1]
        return bool(left)

    def accept(self) -> None:
        """The latest request was answered."""
        self.refused.update(self._suspects[-1:])
        self._suspects = []
