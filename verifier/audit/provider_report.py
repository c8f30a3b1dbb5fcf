"""One self-contained page on what `check` or `probe` found, for a buyer to send to the provider."""

import math
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Any

from verifier.audit.render import environment
from verifier.task.assessment.record import Decision
from verifier.task.transcripts.check import Checker
from verifier.task.transcripts.scoring import Scored

SHOWN_PROVIDERS = 20
SHOWN_ANSWERS = {Decision.REJECTED: 20, Decision.NEEDS_REVIEW: 20, Decision.APPROVED: 5}  # of each provider
SHOWN_TOKENS = 1000  # of a prompt's end, and of an output's beginning
_AXIS = 0.005, 2.0  # nats


@dataclass(frozen=True, repr=False)
class _Answer:
    result: dict[str, Any]
    tokens: int
    prompt: str | None
    output: str | None

    @property
    def concerns(self) -> list[dict[str, Any]]:
        findings = self.result["findings"]
        return [
            finding for status in ("fail", "review") for finding in findings if finding["status"] == status
        ]

    @property
    def unchecked(self) -> list[str]:
        return [
            f["id"] for f in self.result["findings"] if f["status"] == "unchecked" and f["id"] != "commitment"
        ]

    @property
    def error(self) -> float | None:
        return next((f["statistic"] for f in self.result["findings"] if f["id"] == "model"), None) or None


def _place(error: float) -> float:
    """Percent along a logarithmic axis."""
    low, high = _AXIS
    return round(100 * math.log(min(max(error, low), high) / low) / math.log(high / low), 2)


class ProviderReport:
    """Watches a Checker, and keeps a bounded number of its answers."""

    def __init__(self, checker: Checker, *, show_text: bool = False) -> None:
        self._checker, self._show_text = checker, show_text
        self._answers: dict[tuple[str, str], list[_Answer]] = {}
        checker.observers.append(self._observe)

    def _observe(self, scored: Scored, result: dict[str, Any]) -> None:
        if result["provider"] not in self._checker.pools.providers:
            return
        kept = self._answers.setdefault((result["provider"], result["decision"]), [])
        if len(kept) < SHOWN_ANSWERS[result["decision"]]:
            claim, decode = scored.examined.claim, self._checker.verifier.tokenizer.decode
            ids = claim.prompt[-SHOWN_TOKENS:], claim.emitted[:SHOWN_TOKENS]
            prompt, output = map(decode, ids) if self._show_text else (None, None)
            kept.append(_Answer(result, len(claim.emitted), prompt, output))

    def html(self) -> str:
        totals, verifier = self._checker.totals(), self._checker.verifier
        gravest_first = sorted(
            totals["providers"].items(), key=lambda x: -list(Decision).index(x[1]["decision"])
        )
        providers = [
            described
            | {
                "name": name,
                "errors": self._checker.pools.providers[name].errors,
                "shown": [answer for kind in SHOWN_ANSWERS for answer in self._answers.get((name, kind), ())],
            }
            for name, described in gravest_first[:SHOWN_PROVIDERS]
        ]
        jinja = environment(as_html=True)
        jinja.filters["place"] = _place
        return jinja.get_template("providers.html.jinja").render(
            providers=providers,
            totals=totals,
            model=verifier.model,
            bounds=verifier.assessor.bounds,
            stack=", ".join(f"{name} {value}" for name, value in verifier.scorer.info.stack.items()),
            made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, by verifier {version('verifier')}",
            show_text=self._show_text,
        )
