"""The calibration's plot, as one self-contained SVG."""

import math
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from verifier.task.assessment.bounds import Limit

LEFT, PANEL, GUTTER, RATES, TOP, ROW = 190, 420, 50, 220, 84, 30  # pixels
HONEST, CHEAT, INK, GRID = "#1f6fb2", "#c2571a", "#222", "#ddd"


def calibration_plot(
    title: str, classes: dict[str, dict[str, Any]], figures: dict[str, list[float]], limit: Limit
) -> bytes:
    """For each class: every transcript's `model` statistic, and the held-out share that is not approved."""
    bottom, rates_left = TOP + ROW * len(classes), LEFT + PANEL + GUTTER
    width, height = rates_left + RATES + 30, bottom + 36
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {width} {height}")
    svg.set("style", "font: 12px sans-serif")

    def add(tag: str, **attributes: float | str) -> Element:
        written = {key: x if isinstance(x, str) else f"{x:.4g}" for key, x in attributes.items()}
        return SubElement(svg, tag, {key.replace("_", "-"): x for key, x in written.items()})

    def text(x: float, y: float, words: str, anchor: str = "middle") -> None:
        add("text", x=x, y=y, text_anchor=anchor, fill=INK).text = "".join(filter(str.isprintable, words))

    def rule(x: float, colour: str = GRID, dashes: str = "none") -> None:
        add("line", x1=x, x2=x, y1=TOP, y2=bottom, stroke=colour, stroke_dasharray=dashes)

    lowest, highest = limit.review / 4, max(1.2, 2 * (limit.reject or limit.review))

    def place(value: float) -> float:
        return LEFT + PANEL * math.log(max(value, lowest) / lowest) / math.log(highest / lowest)

    add("rect", width=width, height=height, fill="white")
    text(12, 22, f"{title}: outputs of 16 tokens or more", "start")
    text(LEFT + PANEL / 2, 52, "Top-K logprob error of each transcript (nats), and the fitted bounds")
    text(rates_left + RATES / 2, 52, "Not approved, held out (95% interval)")
    for tick in (step * 10.0**power for power in range(-3, 1) for step in (1, 2, 5)):
        if lowest <= tick <= highest:
            rule(place(tick))
            text(place(tick), bottom + 16, f"{tick:g}")
    for name, bound, anchor in (("review", limit.review, "end"), ("reject", limit.reject, "start")):
        if bound:
            rule(place(bound), INK, "4 3")
            text(place(bound), TOP - 6, name, anchor)
    for percent in (0, 25, 50, 75, 100):
        rule(rates_left + RATES * percent / 100)
        text(rates_left + RATES * percent / 100, bottom + 16, f"{percent}%")
    for row, (name, report) in enumerate(classes.items()):
        y, colour = TOP + ROW * (row + 0.5), HONEST if report["honest"] else CHEAT
        text(LEFT - 10, y + 4, f"{name[:24]} ({report['transcripts']})", "end")
        for number, value in enumerate(figures[name]):
            add("circle", cx=place(value), cy=y + 4 * (number % 5 - 2), r=2.5, fill=colour, fill_opacity=0.6)
        flagged = report["not_approved"]
        low, high, rate = (rates_left + RATES * x for x in (*flagged["interval"], flagged["rate"]))
        add("line", x1=low, x2=high, y1=y, y2=y, stroke=colour, stroke_width=2)
        add("circle", cx=rate, cy=y, r=4, fill=colour)
    return bytes(tostring(svg, encoding="utf-8")) + b"\n"
