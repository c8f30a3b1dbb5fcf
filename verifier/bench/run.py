"""One run of the benchmark."""

import gc
import resource
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from verifier.bench.baselines import Floor, plain_rates
from verifier.bench.costs import HostOnly, assessment_seconds
from verifier.bench.tasks import commit, stand_in_profile
from verifier.bench.timing import seconds
from verifier.bench.workloads import MULTI_TURN, Sequence, Tokens, count_tokens
from verifier.engine.batching.runner import PackedRunner
from verifier.engine.device import choose_device
from verifier.engine.interface import Request
from verifier.engine.local import LocalEngine
from verifier.engine.model.architecture import DTYPES, Config
from verifier.engine.remote.replica import Build, local_engine
from verifier.errors import VerifierError
from verifier.files import read_json
from verifier.models.profiles import ModelProfile
from verifier.task.pipeline import Verifier

SMALL_TASK = 64  # tokens of prompt, and of output
WARM_ROUNDS = 9
HOST_TASKS = 16  # of 512 + 512 tokens, on every device


@dataclass
class Row:
    """Rates are in tokens/s, counting prompt and output."""

    workload: str
    tasks: int
    tokens: int
    ours: float
    computed_share: float  # of the tokens, which did not come from the prefix cache
    floor: float | None = None
    transformers: float | None = None
    one_engine: float | None = None  # the in-process rate, when `ours` is that of another engine


@dataclass
class Largest:
    prompt_tokens: int
    output_tokens: int
    seconds: float
    peak_bytes: int  # of the device, weights and prefix cache included


@dataclass
class Report:
    weights: str
    top_k: int
    threads: int
    stack: dict[str, str]
    replicas: int = 1
    rows: list[Row] = field(default_factory=list)
    multi_turn: Row | None = None
    small_task_ms: float = 0  # from submitting 64 + 64 tokens to the engine until its scores are back
    host_us_per_token: float = 0  # all but the model and its launches, for a generated token
    assessment_share: float | None = None  # what probes and draws add to chat's time
    largest: Largest | None = None


def run_benchmark(
    model: Config | ModelProfile,
    workloads: Iterable[str],
    *,
    model_dir: Path | None = None,
    device: str | None = None,
    repeats: int = 3,
    largest: bool = False,
    with_transformers: bool = True,
    place: Callable[[Build], Build] | None = None,
    announce: Callable[[str], None] = lambda step: None,
) -> Report:
    """`model` is a Profile with its real weights, or the content of a config.json, given random ones.

    With `place`, our rates are timed again on the engine that it makes. The rest stay those of one device.
    """
    chosen, names = choose_device(device), list(workloads)
    with ExitStack() as stack:
        if isinstance(model, ModelProfile):
            verifier = Verifier(model, model_dir=model_dir, device=device)
        else:
            profile = stand_in_profile(Path(stack.enter_context(TemporaryDirectory())), model)
            verifier = Verifier(profile, engine=lambda _: LocalEngine.with_random_weights(model, device))
        stack.enter_context(verifier)
        plain: dict[str, float] = {}
        if with_transformers and (compared := [name for name in names if name != MULTI_TURN]):
            announce("Timing plain transformers")
            config, top_k = read_json(verifier.folder / "config.json"), verifier.model.profile.required_top_k
            # First, before the engine tunes the process; and on a thread whose OpenMP workers end with it.
            with ThreadPoolExecutor(1) as thread:
                plain = thread.submit(plain_rates, config, chosen, top_k, compared, repeats).result()
            _free_the_device()
        announce("Loading and warming up")
        weights = "real" if model is verifier.model else "random"
        session = _Session(verifier, repeats, announce)
        report = session.measure(names, weights, largest)
        if place:
            _free_the_device()
            build = partial(LocalEngine, random_shape=model) if isinstance(model, dict) else local_engine
            with Verifier(
                verifier.model, model_dir=verifier.folder, device=device, engine=place(build)
            ) as other:
                session.measure_again(report, other)
    for row in report.rows:
        row.transformers = plain.get(row.workload)
    return report


def _free_the_device() -> None:
    """Two copies of the model may not fit together."""
    gc.collect()
    torch.cuda.empty_cache()


class _Session:
    def __init__(self, verifier: Verifier, repeats: int, announce: Callable[[str], None]) -> None:
        assert isinstance(verifier.scorer, LocalEngine)
        self._verifier, self._engine, self._repeats, self._announce = (
            verifier,
            verifier.scorer,
            repeats,
            announce,
        )
        self._device, self._top_k = self._engine.runner.device, verifier.model.profile.required_top_k
        info = self._engine.info
        self._tokens = Tokens(info.vocab_size, info.context_length, self._device.type == "cpu")

    def measure(self, workloads: list[str], weights: str, largest: bool) -> Report:
        info, runner = self._engine.info, self._engine.runner
        report = Report(weights, self._top_k, torch.get_num_threads(), info.stack)
        # Long enough for the allocator and the prefix cache to reach the state of a running node.
        self._verify(self._verifier, [one for _ in range(WARM_ROUNDS) for one in self._tokens.round("chat")])
        for name in workloads:
            self._announce(f"Timing {name}")
            if name == MULTI_TURN:
                report.multi_turn = self._row(name)
            else:
                report.rows.append(self._row(name))
        if largest:
            self._announce("Timing the largest Task")
            report.largest = self._largest()
        self._announce("Timing the smaller costs and the matmul floor")
        report.small_task_ms = 1e3 * median(self._small_task() for _ in range(5 * self._repeats))
        report.host_us_per_token = 1e6 * self._host_seconds()
        self._verifier.close()  # OpenMP slows down while two threads each keep a pool of workers
        if isinstance(runner, PackedRunner):
            floor = Floor(runner.decoder, info.batch_tokens, self._repeats)
            for row in report.rows:
                row.floor = floor.rate(self._tokens.round(row.workload))
        if chat := next((row for row in report.rows if row.workload == "chat"), None):
            dtype = DTYPES[info.stack["dtype"]]
            added = assessment_seconds(self._tokens, info, self._device, dtype, self._top_k)
            report.assessment_share = added * chat.ours / 2  # half of chat's tokens are generated
        return report

    def measure_again(self, report: Report, other: Verifier) -> None:
        """Each replica gets as much work as the one engine had."""
        report.replicas = other.scorer.info.batch_tokens // self._engine.info.batch_tokens
        for row in filter(None, (*report.rows, report.multi_turn)):
            self._announce(f"Timing {row.workload} on {report.replicas} replicas")
            runs = [
                [sequence for _ in range(report.replicas) for sequence in self._tokens.run(row.workload)]
                for _ in range(self._repeats)
            ]
            row.one_engine, row.tasks, row.tokens = row.ours, len(runs[0]), count_tokens(runs[0])
            row.ours = row.tokens / median(self._verify(other, run) for run in runs)

    def _verify(self, verifier: Verifier, sequences: list[Sequence]) -> float:
        """Seconds from the Tasks' bytes to their finished results."""
        tasks = [commit(verifier, sequence) for sequence in sequences]

        def verify_all() -> None:
            for outcome in verifier.verify_many(tasks):
                if isinstance(outcome, VerifierError):
                    raise outcome

        return seconds(verify_all, self._device)

    def _row(self, name: str) -> Row:
        runs = [self._tokens.run(name) for _ in range(self._repeats)]
        tokens, before = count_tokens(runs[0]), self._engine.computed_tokens
        rate = tokens / median(self._verify(self._verifier, run) for run in runs)
        return Row(
            name, len(runs[0]), tokens, rate, (self._engine.computed_tokens - before) / tokens / len(runs)
        )

    def _small_task(self) -> float:
        request = Request(self._tokens.ids(SMALL_TASK), self._tokens.ids(SMALL_TASK), self._top_k)
        return seconds(lambda: self._engine.submit(request).result(), self._device)

    def _host_seconds(self) -> float:
        info = self._engine.info
        length = min(512, info.context_length // 2)
        with Verifier(
            self._verifier.model, model_dir=self._verifier.folder, engine=lambda _: HostOnly(info)
        ) as host:
            sequences = [(self._tokens.ids(length), self._tokens.ids(length)) for _ in range(HOST_TASKS)]
            once = partial(self._verify, host, sequences)
            return median(once() for _ in range(self._repeats)) / (HOST_TASKS * length)

    def _largest(self) -> Largest:
        prompt, output = self._tokens.largest()
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        elapsed = self._verify(self._verifier, [(prompt, output)])
        if self._device.type == "cuda":
            peak = torch.cuda.max_memory_allocated(self._device)
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
                1 if sys.platform == "darwin" else 1024
            )
        return Largest(len(prompt), len(output), elapsed, peak)
