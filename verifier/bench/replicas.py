"""How many Ray replicas one process keeps busy. Only the scoring is stubbed."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from verifier.bench.costs import HostOnly
from verifier.bench.stub import FixedDelay
from verifier.bench.tasks import TESTNET_TOP_K, commit, stand_in_profile
from verifier.bench.workloads import Tokens
from verifier.engine.interface import BATCH_TOKENS, EngineInfo, Request, Scores
from verifier.engine.model.shapes import SHAPES
from verifier.engine.remote.cluster import ClusterEngine, Placement
from verifier.errors import VerifierError
from verifier.task.data import TaskData
from verifier.task.pipeline import Verifier

SHAPE = SHAPES["qwen3.8-27b-fp8"]
REPLICA_RATE = 18_000  # tokens a second: the 27B on one H100
LENGTH = 512  # of each prompt, and of each output
DISTINCT_TASKS = 32
WARM_UP_SECONDS = 3.0  # the queues fill
DEFAULT_COUNTS, SATURATED = (8, 16, 32, 64), 0.9


@dataclass(frozen=True)
class Row:
    replicas: int
    busy_share: float  # the stubs' delay for the Tasks finished, over their time in all
    tokens_per_second: float
    tasks_per_second: float
    node_cpu_share: float  # of one core, in this process alone
    feedable_replicas: float  # how many that cost would allow with a whole core


@dataclass(frozen=True)
class Report:
    scoring: str
    tasks: str
    cores: int  # the node, Ray and the stubs all share them
    rows: list[Row]


class _Recorder(HostOnly):
    def __init__(self, info: EngineInfo) -> None:
        super().__init__(info)
        self.answers: dict[bytes, Scores] = {}

    def submit(self, request: Request) -> Future[Scores]:
        future = super().submit(request)
        self.answers[request.output.tobytes()] = future.result()
        return future


def run_replica_benchmark(
    counts: list[int] | None, seconds: float, announce: Callable[[str], None]
) -> Report:
    placements = [Placement(replicas=count) for count in counts or DEFAULT_COUNTS]
    info = EngineInfo(SHAPE["vocab_size"], 2 * LENGTH, BATCH_TOKENS["cuda"], {"device": "cpu"})
    recorder, tokens, rows = _Recorder(info), Tokens(info.vocab_size, info.context_length, False), []
    with TemporaryDirectory() as folder:
        model = stand_in_profile(Path(folder), SHAPE)
        with Verifier(model, engine=lambda _: recorder) as verifier:
            tasks = [
                commit(verifier, (tokens.ids(LENGTH), tokens.ids(LENGTH))) for _ in range(DISTINCT_TASKS)
            ]
            for task in tasks:
                verifier.verify(task)
        stub = partial(FixedDelay, info, REPLICA_RATE, recorder.answers)
        for placement in placements:
            announce(f"Starting {placement.replicas} stub replicas")
            engine = partial(ClusterEngine, placement=placement, build=stub)
            with Verifier(model, device="cpu", engine=engine) as verifier:
                rows.append(_measure(verifier, tasks, seconds))
            if not counts and rows[-1].busy_share < SATURATED:
                break
    return Report(
        scoring=f"Scoring is stubbed to a fixed delay of {REPLICA_RATE:,} tokens/s a replica. No model runs.",
        tasks=f"Tasks of {LENGTH} + {LENGTH} tokens, K = {TESTNET_TOP_K}",
        cores=os.cpu_count() or 1,
        rows=rows,
    )


def _measure(verifier: Verifier, tasks: list[TaskData], seconds: float) -> Row:
    replicas = verifier.scorer.info.batch_tokens // BATCH_TOKENS["cuda"]
    outcomes = verifier.verify_many(cycle(tasks))

    def finish_for(duration: float) -> int:
        finished, stop = 0, time.monotonic() + duration
        while not finished or time.monotonic() < stop:
            if isinstance(outcome := next(outcomes), VerifierError):
                raise outcome
            finished += 1
        return finished

    finish_for(0)
    finish_for(WARM_UP_SECONDS)
    started, cpu_before = time.monotonic(), time.process_time()
    finished = finish_for(seconds)
    elapsed, cpu = time.monotonic() - started, time.process_time() - cpu_before
    work = finished * 2 * LENGTH / REPLICA_RATE  # replica-seconds
    rate = finished / elapsed
    return Row(replicas, work / (replicas * elapsed), rate * 2 * LENGTH, rate, cpu / elapsed, work / cpu)
