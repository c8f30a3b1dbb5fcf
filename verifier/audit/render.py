"""A dossier as Markdown or as one self-contained HTML page. Whatever a receipt says stays text."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from verifier.audit.dossier import Dossier, Reading, Text
from verifier.audit.headlines import doubts, figure, is_in_prompt
from verifier.audit.rows import tally
from verifier.protocol.values import SCALE
from verifier.task.assessment.record import Finding

# Control characters but tab and newline, and those that reorder the text around them.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
_PLOT_COLUMNS = 340
_QUOTED_TOKENS = 8
_SHADE_BOUNDS = (
    ("mean_abs_logprob_diff_fp_1e6", "pass_bound"),
    ("abs_logprob_diff_p95_fp_1e6", "pass_bound"),
    ("abs_logprob_diff_p99_fp_1e6", "pass_bound"),
    ("mean_abs_logprob_diff_fp_1e6", "reject_bound"),
)


def visible(text: object) -> str:
    return _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], str(text))


def _markdown_text(value: object) -> str:
    if isinstance(value, Markup):
        return value
    return _MARKDOWN.sub(lambda match: "\\" + match[0], " ".join(visible(value).split()))


def _fenced(text: str) -> Markup:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return Markup(f"{fence}text\n{visible(text)}\n{fence}")


def _html_text(value: object) -> object:
    return value if isinstance(value, Markup) else visible(value)


def _gauge(reading: Reading) -> float:
    """Percent along a bar whose thirds are PASS, INCONCLUSIVE and REJECT."""
    low, high = reading.pass_bound, reading.reject_bound
    if low <= high:
        return float(np.interp(reading.value, (0, low, high, 2 * high), (1, 33.3, 66.7, 99)))
    return float(np.interp(reading.value, (0, high, low, SCALE), (99, 66.7, 33.3, 1)))


@dataclass(frozen=True)
class _Differences:
    """The shaded output and the plot. Shades change at the Profile's own bounds."""

    values: list[int | None]
    bounds: list[int]

    def shade(self, value: int | None) -> str:
        return "none" if value is None else f"s{bisect_left(self.bounds, value)}"

    def notes(self) -> Iterable[tuple[str, str]]:
        """Each position's shade, and what it says when pointed at."""
        return ((self.shade(v), "not compared" if v is None else f"{v / SCALE:.4f}") for v in self.values)

    @property
    def columns(self) -> list[int | None]:
        """A long output is binned by its worst position, so that no spike is lost."""
        step = -(-len(self.values) // _PLOT_COLUMNS)
        bins = (self.values[start : start + step] for start in range(0, len(self.values), step))
        return [None if None in chunk else max(filter(None, chunk), default=0) for chunk in bins]

    @property
    def worst(self) -> list[tuple[int, int | None]]:
        return sorted(enumerate(self.values), key=lambda pair: (pair[1] is not None, -(pair[1] or 0)))[:10]


def _marks(findings: Iterable[Finding]) -> dict[int, list[Finding]]:
    marks: dict[int, list[Finding]] = {}
    for finding in findings:
        for position in set(finding.worst_positions):
            marks.setdefault(position, []).append(finding)
    return marks


def _tokens(
    labels: Iterable[str], notes: Iterable[tuple[str, str]], marks: dict[int, list[Finding]]
) -> Markup:
    """Built here, since a template's loop takes seconds over a long output."""
    spans = []
    for position, (label, (shade, note)) in enumerate(zip(labels, notes, strict=False)):
        if found := marks.get(position):
            names = escape(visible(", ".join(finding.id[:24] for finding in found[:8])))
            attributes = (
                f'class="{shade} marked {found[0].status}" title="{position}: {note}; found by {names}"'
            )
        else:
            attributes = f'class={shade} title="{position}: {note}"'
        spans.append(f"<span {attributes}>{label and escape(visible(label))}</span>")
    return Markup("".join(spans))


def _differences(dossier: Dossier) -> _Differences | None:
    if not dossier.abs_diff_fp:
        return None
    readings = {reading.name: reading for reading in dossier.metrics[0].readings}
    bounds = sorted(getattr(readings[name], bound) for name, bound in _SHADE_BOUNDS if name in readings)
    return _Differences(dossier.abs_diff_fp, bounds)


def _facts(dossier: Dossier) -> dict[str, object]:
    model = dossier.model
    facts = {
        "Task": dossier.task_id.hex(),
        "Chain": f"{dossier.chain_id}, round {dossier.verify_round}"
        if dossier.verify_round
        else dossier.chain_id,
        "Model": model and f"{model.repo_id} at {model.revision[:12]}",
        "Tokens": None if dossier.tokens is None else f"{dossier.tokens:,}",
        "Worker": dossier.worker_address,
        "Verifier": "a placeholder, offline" if dossier.placeholder else dossier.verifier_address,
        "Stack": dossier.stack and ", ".join(f"{name} {value}" for name, value in dossier.stack.items()),
    }
    return {name: fact for name, fact in facts.items() if fact}


def environment(*, as_html: bool) -> Environment:
    """In these templates, every value stays text."""
    return Environment(
        loader=PackageLoader("verifier.audit"),
        autoescape=as_html,
        finalize=_html_text if as_html else _markdown_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(dossier: Dossier, *, as_html: bool) -> str:
    pages = environment(as_html=as_html)
    pages.filters |= {"fenced": _fenced, "gauge": _gauge, "real": lambda fp: f"{fp / SCALE:.4f}"}
    text, differences, findings = dossier.text or Text(), _differences(dossier), doubts(dossier.assessment)
    labels = text.output_tokens or [f"{token} " for token in text.output_ids or ()]
    prompt_labels = text.prompt_tokens or [
        f"{token} " for token in text.prompt_ids or () if text.prompt is None
    ]
    marks = _marks(finding for finding in findings if not is_in_prompt(finding))
    plain = repeat(("plain", "no value is at hand"))

    def marked(finding: Finding) -> Sequence[str]:
        tokens = prompt_labels if is_in_prompt(finding) else labels
        places = finding.worst_positions[:_QUOTED_TOKENS] if finding in findings else ()
        return [json.dumps(tokens[at], ensure_ascii=False) for at in places if 0 <= at < len(tokens)]

    pages.filters |= {"figure": figure, "marked": marked}
    return pages.get_template("dossier.html.jinja" if as_html else "dossier.md.jinja").render(
        dossier=dossier,
        facts=_facts(dossier),
        tally=tally(dossier.checks),
        differences=differences,
        labels=labels,
        marks=marks,
        prompt=text.prompt or "".join(prompt_labels),
        marked_output=lambda: _tokens(
            labels or repeat(""), differences.notes() if differences else plain, marks
        ),
        marked_prompt=lambda: _tokens(prompt_labels, plain, _marks(filter(is_in_prompt, findings))),
    )
