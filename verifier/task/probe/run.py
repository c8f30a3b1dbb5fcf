"""Ask, judge, and stop once the evidence decides or the budget is spent."""

from collections.abc import Callable, Iterator
from random import Random, SystemRandom
from typing import Any

from verifier.errors import BadInput, Unavailable
from verifier.task.assessment.record import Decision
from verifier.task.probe.endpoint import Endpoint, Refusal
from verifier.task.probe.features import Features
from verifier.task.probe.questions import fresh_question
from verifier.task.transcripts.check import Checker
from verifier.task.transcripts.labels import MAX_LABEL_LENGTH
from verifier.task.transcripts.reading import Line
from verifier.task.transcripts.scoring import Scored

ANSWER_TOKENS = (
    40  # each prompt is evidence of its own, so many short answers decide sooner than one long one
)
LEAST_TOKENS = 8  # that an answer counts for in the budget, so that empty ones end too
APPROVED_SHARE = 0.8  # for an early approval. A copy close to honest noise passes now and then
UNREADABLE_IN_A_ROW = 3


def served_name(endpoint: Endpoint, repo_id: str) -> str:
    """The server's only model, or the only one that goes by the Profile's name."""
    try:
        names = endpoint.models()
    except BadInput:  # if it was the key or the URL, the first question says so
        return repo_id
    short = repo_id.rpartition("/")[2].lower()
    exact = [name for name in names if name.lower().rpartition("/")[2] == short]
    for found in (names, exact, [name for name in names if short in name.lower()]):
        if len(found) == 1:
            return found[0]
    if not names:
        return repo_id
    listed = ", ".join(name[:80] for name in (exact or names)[:10])
    raise BadInput(
        f"{endpoint.host} has {len(names):,} models, such as {listed}; choose one with --served-model"
    )


class Probe:
    def __init__(
        self,
        endpoint: Endpoint,
        checker: Checker,
        served_model: str | None = None,
        *,
        budget: int,
        answers: int,
        is_chat: bool = True,
        random: Random | None = None,
    ) -> None:
        """`budget` counts generated tokens. An approval needs `answers` approved answers."""
        self._endpoint, self._checker, self._random = endpoint, checker, random or SystemRandom()
        self.model = served_model or served_name(endpoint, checker.verifier.model.name)
        self.provider = f"{endpoint.host} ({self.model})"[:MAX_LABEL_LENGTH]
        self.budget, self._answers = budget, answers
        self._is_chat = is_chat and checker.verifier.assessor.prompt_test.has_template
        self._features = Features()
        self.spent = self.asked = 0
        self.stopped: str | None = None  # why
        self.gives: dict[str, Any] = {"token_ids": False, "logprobs": 0, "usage": False, "seed": None}
        checker.observers.append(self._observe)

    def run(self, save: Callable[[dict[str, Any]], None]) -> Iterator[dict[str, Any]]:
        """Each answer's result. Its pair is saved before it is judged."""
        unreadable = 0
        while not (reason := self._reason_to_stop()):
            limit, before = min(ANSWER_TOKENS, self.budget - self.spent), self.spent
            try:
                pair = self._ask(limit)
            except (Unavailable, BadInput) as error:
                if not self.asked:
                    raise
                reason = f"error: {error}"
                break
            self.asked += 1
            save(pair)
            for result in self._checker.check([Line(self.asked, pair)]):
                unreadable = unreadable + 1 if "error" in result else 0
                yield result
            self.spent = max(self.spent, before + (limit if unreadable else min(limit, LEAST_TOKENS)))
            if unreadable >= UNREADABLE_IN_A_ROW:
                reason = "error: its answers cannot be read"
                break
        self.stopped = reason

    def _reason_to_stop(self) -> str | None:
        if provider := self._checker.pools.providers.get(self.provider):
            record = provider.record
            is_enough = record.approved >= max(self._answers, APPROVED_SHARE * record.tasks)
            if provider.decision == Decision.REJECTED or (
                provider.decision == Decision.APPROVED and is_enough
            ):
                return "decided"
        return "budget" if self.budget - self.spent < LEAST_TOKENS else None

    def _ask(self, limit: int) -> dict[str, Any]:
        """Greedy answers show forged logprobs best, and sampled ones test the sampler."""
        question, is_sampled = fresh_question(self._random), self.asked % 2 == 1
        asked: dict[str, Any] = {"model": self.model, "temperature": 1.0 if is_sampled else 0.0}
        asked |= (
            {"messages": [{"role": "user", "content": question}]}
            if self._is_chat
            else {"prompt": f"{question}\n\n"}
        )
        seed = self._random.randrange(2**31) if is_sampled and self.gives["seed"] is not False else None
        while True:
            request = asked | self._features.settings(limit, seed, is_chat=self._is_chat)
            try:
                response = self._endpoint.complete(request)
            except Refusal as refusal:
                if not self._features.give_up_one(str(refusal)):
                    raise
            else:
                self._features.accept()
                return {"provider": self.provider, "request": request, "response": response}

    def _observe(self, scored: Scored, result: dict[str, Any]) -> None:
        claim, gives = scored.examined.claim, self.gives
        self.spent += max(len(claim.emitted), (claim.usage and claim.usage.generated) or 0)
        gives["token_ids"] |= claim.recovery.guessed is None
        gives["usage"] |= claim.usage is not None
        gives["logprobs"] = max(gives["logprobs"], claim.values.top_k if claim.values else 0)
        if "seed" in self._features.refused:
            gives["seed"] = False
        elif claim.seed is not None:  # once a seed does not replay, no more are sent
            gives["seed"] = any(f["id"] == "seed" and f["statistic"] is not None for f in result["findings"])

    def describe(self) -> dict[str, Any]:
        return {
            "provider": self.provider,
            "stopped": self.stopped,
            "requests": self.asked,
            "generated_tokens": self.spent,
            "budget": self.budget,
            "gives": self.gives,
        }
