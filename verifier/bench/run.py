"""One run of the benchmark."""

import gc
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from verifier.bench.apart import Apart
from verifier.bench.baseline import Baseline
from verifier.bench.costs import HostOnly, assessment_seconds
from verifier.bench.floor import Floor, Matmuls
from verifier.bench.report import Largest, Report, Row, Streaming
from verifier.bench.seeds import replay_costs
from verifier.bench.server import Server
from verifier.bench.tasks import commit, stand_in_profile
from verifier.bench.timing import seconds, take_turns, times_as_fast
from verifier.bench.workloads import MULTI_TURN, Sequence, Tokens, count_tokens
from verifier.engine.batching.runner import PackedRunner
from verifier.engine.device import choose_device
from verifier.engine.host import peak_resident_bytes
from verifier.engine.interface import Request
from verifier.engine.local import LocalEngine
from verifier.engine.model.architecture import DTYPES, Config
from verifier.engine.remote.replica import Build, local_engine
from verifier.errors import BadInput, VerifierError
from verifier.files import read_json
from verifier.models.profiles import ModelProfile
from verifier.task.data import TaskData
from verifier.task.pipeline import Verifier

SMALL_TASK = 64  # tokens of prompt, and of output
WARM_ROUNDS = {"cpu": 4, "cuda": 9}  # of chat, for the allocator to reach the state of a running node
HOST_TASKS = 16  # of 512 + 512 tokens, on every device

Timer = Callable[[list[Sequence]], float]


@dataclass(frozen=True)
class Options:
    workloads: list[str]
    model_dir: Path | None = None
    device: str | None = None
    repeats: int = 5
    largest: bool = False
    with_transformers: bool = True
    against: str | None = None  # a vLLM server's URL
    concurrency: int = 1  # of the calls to it
    weight_memory: int | None = None  # for a second engine, which streams the rest
    place: Callable[[Build], Build] | None = None  # makes another engine, on which our rates are timed again


def run_benchmark(
    model: Config | ModelProfile, options: Options, announce: Callable[[str], None] = lambda step: None
) -> Report:
    """`model` is a Profile with its real weights, or the content of a config.json, given random ones."""
    with ExitStack() as stack:
        if isinstance(model, ModelProfile):
            profile, build, weights = model, local_engine, "real"
        else:
            profile = stand_in_profile(Path(stack.enter_context(TemporaryDirectory())), model)
            build, weights = partial(LocalEngine, random_shape=model), "random"
        verifier = Verifier(profile, model_dir=options.model_dir, device=options.device, engine=build)
        run = _Run(stack.enter_context(verifier), weights, options, announce)
        run.time_workloads()
        run.time_single_tasks()
        if options.weight_memory is not None:
            run.time_streaming(build)
        verifier.close()  # OpenMP slows down while two threads each keep a pool of workers
        run.time_assessment()
        if options.place:
            run.time_again(options.place(build))
        return run.report


def _verify(verifier: Verifier, tasks: list[TaskData]) -> list[bytes]:
    roots = []
    for outcome in verifier.verify_many(tasks):
        if isinstance(outcome, VerifierError):
            raise outcome
        roots.append(outcome.receipt.verifier_value_root)
    return roots


class _Run:
    def __init__(
        self, verifier: Verifier, weights: str, options: Options, announce: Callable[[str], None]
    ) -> None:
        from verifier.engine.model.foreign import context_length, transformers_config

        self._verifier, self._options, self._announce = verifier, options, announce
        self._device, self._top_k = choose_device(options.device), verifier.model.profile.required_top_k
        self._config = read_json(verifier.folder / "config.json")
        settings = transformers_config(self._config).get_text_config()
        self._tokens = Tokens(settings.vocab_size, context_length(settings), self._device.type == "cpu")
        self.report = Report(weights, self._top_k, torch.get_num_threads(), {})

    def time_workloads(self) -> None:
        """Ours and its rivals in turns. Transformers loads first, so that we plan around its memory."""
        options, report = self._options, self.report
        compared = [name for name in options.workloads if name != MULTI_TURN]
        with ExitStack() as stack:
            server = baseline = floor = None
            if options.against:
                server = Server(options.against, self._verifier.model.name, self._top_k, options.concurrency)
                stack.enter_context(closing(server))
            if options.with_transformers and compared:
                self._announce("Tuning transformers")
                baseline = stack.enter_context(
                    Apart(partial(Baseline, self._config, self._device, self._top_k))
                )
                samples = {name: self._tokens.run(name) for name in compared}
                report.transformers_setup = baseline.call(Baseline.tune, samples)
            self._load()
            if compared and isinstance(runner := self._engine.runner, PackedRunner):
                matmuls = Matmuls.of(runner.decoder, self._engine.info.batch_tokens)
                floor = stack.enter_context(Apart(partial(Floor, matmuls)))
                floor.call(Floor.seconds, [])  # to warm up
            if server:
                report.against = server.compare(self._engine, self._tokens.round("chat"))
            self._warm_up(self._verifier)
            for name in compared:
                rivals: dict[str, Timer] = {"vllm": server.seconds} if server else {}
                if baseline:
                    rivals["transformers"] = partial(baseline.call, Baseline.seconds, name)
                if floor:
                    rivals["floor"] = partial(floor.call, Floor.seconds)
                report.rows.append(self._row(name, rivals))
            if floor:
                report.floor_libraries = floor.call(Floor.libraries)
        if MULTI_TURN in options.workloads:
            report.multi_turn = self._row(MULTI_TURN, {})

    def time_single_tasks(self) -> None:
        def small_task() -> float:
            request = Request(self._tokens.ids(SMALL_TASK), self._tokens.ids(SMALL_TASK), self._top_k)
            return seconds(lambda: self._engine.submit(request).result(), self._device)

        self.report.small_task_ms = 1e3 * median(small_task() for _ in range(3 * self._options.repeats))
        self.report.host_us_per_token = 1e6 * self._host_seconds()
        if self._options.largest:
            self._announce("Timing the largest Task")
            self.report.largest = self._largest()

    def time_streaming(self, build: Build) -> None:
        """A second engine takes turns with the first. Both then share one process, and its OpenMP."""
        self._announce("Loading with streamed weights")
        torch.cuda.empty_cache()
        with self._another(build, self._options.weight_memory) as other:
            memory = other.scorer.info.memory
            if not (memory and memory.streamed_bytes):
                raise BadInput("no weights are streamed with this --weight-memory; give less")
            if memory.file_bytes and self.report.weights == "random":
                raise BadInput("host memory is too small for the random weights, and they have no files")
            found = Streaming(memory.resident_bytes, memory.streamed_bytes, memory.working_bytes)
            self._warm_up(other)
            verifiers = {"resident": self._verifier, "streamed": other}
            roots: dict[str, list[bytes]] = {name: [] for name in verifiers}

            def timed(name: str, tasks: list[TaskData]) -> float:
                return seconds(lambda: roots[name].extend(_verify(verifiers[name], tasks)), self._device)

            for row in self._rows():
                self._announce(f"Timing {row.workload}, streamed and resident")
                turns = ([commit(other, one) for one in run] for run in self._runs(row.workload))
                row.seconds |= take_turns({name: partial(timed, name) for name in verifiers}, turns)
                row.streamed = row.tokens / median(row.seconds["streamed"])
                row.ratios["streamed"] = times_as_fast(row.seconds["streamed"], row.seconds["resident"])
            found.same_roots = roots["resident"] == roots["streamed"]
            self.report.streaming = found

    def time_assessment(self) -> None:
        chat = next((row for row in self.report.rows if row.workload == "chat"), None)
        if chat is None:
            return
        self._announce("Timing the assessment")
        info, top_k = self._engine.info, self._top_k
        added = assessment_seconds(self._tokens, info, self._device, DTYPES[info.stack["dtype"]], top_k)
        self.report.assessment_share = added * chat.ours / 2  # half of chat's tokens are generated
        tasks = [self._tokens.round("chat")[0] for _ in range(self._options.repeats)]
        task_seconds, bounds = chat.tokens / chat.tasks / chat.ours, self._verifier.assessor.bounds
        self.report.seed_replay = replay_costs(tasks, task_seconds, info.vocab_size, top_k, bounds)

    def time_again(self, build: Build) -> None:
        """On another engine. Each replica gets as much work as the one engine had."""
        gc.collect()  # two copies of the model may not fit together
        torch.cuda.empty_cache()
        with self._another(build) as other:
            replicas = self.report.replicas = other.scorer.info.batch_tokens // self._engine.info.batch_tokens
            for row in self._rows():
                self._announce(f"Timing {row.workload} on {replicas} replicas")
                runs = self._runs(row.workload, replicas)
                row.one_engine, row.tasks, row.tokens = row.ours, len(runs[0]), count_tokens(runs[0])
                row.ours = row.tokens / median(self._seconds(other, run) for run in runs)

    def _load(self) -> None:
        self._announce("Loading and warming up")
        assert isinstance(self._verifier.scorer, LocalEngine)
        self._engine = self._verifier.scorer
        self.report.stack = self._engine.info.stack

    def _another(self, build: Build, weight_memory: int | None = None) -> Verifier:
        model, folder, device = self._verifier.model, self._verifier.folder, self._options.device
        return Verifier(model, model_dir=folder, device=device, weight_memory=weight_memory, engine=build)

    def _warm_up(self, verifier: Verifier) -> None:
        if isinstance(verifier.scorer, LocalEngine):
            verifier.scorer.wait_warm()
        rounds = range(WARM_ROUNDS[self._device.type])
        self._seconds(verifier, [one for _ in rounds for one in self._tokens.round("chat")])

    def _rows(self) -> list[Row]:
        return [row for row in (*self.report.rows, self.report.multi_turn) if row]

    def _runs(self, name: str, copies: int = 1) -> list[list[Sequence]]:
        turns = range(self._options.repeats)
        return [[one for _ in range(copies) for one in self._tokens.run(name)] for _ in turns]

    def _seconds(self, verifier: Verifier, sequences: list[Sequence]) -> float:
        """From the Tasks' bytes to their finished results."""
        tasks = [commit(verifier, sequence) for sequence in sequences]
        return seconds(partial(_verify, verifier, tasks), self._device)

    def _row(self, name: str, rivals: dict[str, Timer]) -> Row:
        self._announce(f"Timing {name}")
        runs, before = self._runs(name), self._engine.computed_tokens
        times = take_turns({"ours": partial(self._seconds, self._verifier)} | rivals, runs)
        tokens = count_tokens(runs[0])
        rates = {who: tokens / median(own) for who, own in times.items()}
        return Row(
            name,
            len(runs[0]),
            tokens,
            ours=rates["ours"],
            computed_share=(self._engine.computed_tokens - before) / tokens / len(runs),
            floor=rates.get("floor"),
            transformers=rates.get("transformers"),
            vllm=rates.get("vllm"),
            ratios={who: times_as_fast(times["ours"], times[who]) for who in rivals},
            seconds=times,
        )

    def _host_seconds(self) -> float:
        info = self._engine.info
        length = min(512, info.context_length // 2)
        with self._another(lambda _: HostOnly(info)) as host:
            sequences = [(self._tokens.ids(length), self._tokens.ids(length)) for _ in range(HOST_TASKS)]
            times = (self._seconds(host, sequences) for _ in range(self._options.repeats))
            return median(times) / (HOST_TASKS * length)

    def _largest(self) -> Largest:
        (prompt, output), on_gpu = self._tokens.largest(), self._device.type == "cuda"
        if on_gpu:
            torch.cuda.reset_peak_memory_stats(self._device)
        elapsed = self._seconds(self._verifier, [(prompt, output)])
        peak = torch.cuda.max_memory_allocated(self._device) if on_gpu else peak_resident_bytes()
        return Largest(len(prompt), len(output), elapsed, peak)
