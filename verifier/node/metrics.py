"""The node's Prometheus metrics."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from verifier.node.journal.record import Outcome
from verifier.protocol.judgment import Verdict
from verifier.task.assessment.record import Decision, Grade

Obstacles = dict[str, str]  # why no hand is raised, by label

OBSTACLES = (
    *("starting", "draining", "settings", "metrics", "log", "journal", "disk", "foreign_commit"),
    *("chain", "history", "streams", "model", "key", "fees", "bond", "support", "jail"),
)
GAUGES = {
    "height": "The chain's height, as far as the node believes it.",
    "block_seconds": "The measured time between blocks.",
    "at_risk": "Raised hands, and duties not yet revealed.",
    "exposure": "Jailings, and everything that could still become one.",
    "cap": "No hand is raised once the exposure reaches it.",
    "queue_duties": "Duties that are not yet scored.",
    "queue_tokens": "Their tokens.",
    "tokens_per_second": "The engines' measured rate.",
    "start_seconds": "From the start of the process until every model had scored.",
    "commit_window_seconds": "The time that a new duty has to commit.",
    "endpoints_failing": "Endpoints of the chain that are down, behind or not believed.",
    "streams": "Builders to which a stream is bound.",
    "streams_missing": "Builders of the set to which none is.",
    "jail_count": "The chain's count.",
    "fee_balance": "The service account's balance.",
    "fees_needed": "What it takes to rescue as many duties as the cap allows.",
    "bond": "The bond in effect.",
    "bond_free": "The part of it that no duty has reserved.",
    "bond_needed": "The least bond that the served Profiles take.",
    "support_seconds_left": "Until the first model's support lapses.",
    "earnings_claimable": "Earnings that the chain holds for the operator.",
}


class Metrics(Collector):
    """A series whose labels are known is there from the start, since `increase` misses a first sample.

    A gauge is NaN until its value is known.
    """

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.blocks_left = Histogram(
            "verifier_blocks_left",
            "Blocks before its deadline at which our commit or reveal landed.",
            ["message"],
            buckets=(0, 1, 2, 3, 5, 8, 12, 20, 50, 100, 1000),
            registry=self.registry,
        )
        for message in ("commit", "reveal"):
            self.blocks_left.labels(message)
        counter = self._counter
        self.duties = counter("duties", "Duties that ended.", outcome=tuple(Outcome))
        self.hands = counter("announcements", "Announced Tasks: raised, or why not.", answer=["raised"])
        self.verdicts = counter("verdicts", "Verdicts that we revealed.", verdict=tuple(Verdict))
        self.assessments = counter(
            "assessments", "Our assessments.", decision=tuple(Decision), grade=tuple(Grade)
        )
        self.disputed = counter("disputed", "Tasks that our assessment rejected and the chain passed.")
        self.agreement = counter(
            "rounds", "Closed rounds that we revealed in.", agreement=("agreed", "outvoted", "no_cluster")
        )
        self.paid = counter("paid", "What settled duties paid, in the chain's smallest unit.")
        self.builder_errors = counter("builder_errors", "Failed calls to Builders.", builder=(), cause=())
        self.rescues = counter(
            "self_rescues", "Messages that we sent as our own transaction.", message=("commit", "reveal")
        )
        self.faults = counter(
            "faults", "Our own failures, which were retried.", part=("engine", "duty", "journal")
        )
        self.tokens = counter("scored_tokens", "Prompt and output tokens scored.", model=())
        # The node replaces these two once it is up.
        self.gauges: Callable[[], Mapping[str, float | None]] = dict
        self.obstacles: Callable[[], Obstacles] = lambda: {"starting": "the chain has not been reached yet"}
        self.registry.register(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        values, obstacles = self.gauges(), self.obstacles()
        for name, meaning in GAUGES.items():
            value = values.get(name)
            yield GaugeMetricFamily(f"verifier_{name}", meaning, math.nan if value is None else value)
        yield GaugeMetricFamily("verifier_ready", "1 if nothing keeps the node from a duty.", not obstacles)
        each = GaugeMetricFamily("verifier_obstacle", "1 while it keeps the node from one.", labels=["name"])
        for name in dict.fromkeys((*OBSTACLES, *obstacles)):
            each.add_metric([name], name in obstacles)
        yield each

    def _counter(self, name: str, meaning: str, **labels: Sequence[str]) -> Counter:
        counter = Counter(f"verifier_{name}", meaning, labels, registry=self.registry)
        for values in product(*labels.values()) if labels else ():
            counter.labels(*values)
        return counter
