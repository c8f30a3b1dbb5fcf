"""The engine in this process."""

import atexit
import logging
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from itertools import count
from pathlib import Path
from typing import Self

import torch

from verifier.engine.batching.head import no_scores
from verifier.engine.batching.job import Job, check_request, new_job
from verifier.engine.batching.loading import load_runner
from verifier.engine.batching.loop import Loop
from verifier.engine.batching.runner import Runner
from verifier.engine.device import is_out_of_memory
from verifier.engine.interface import EngineConfig, EngineInfo, Request, Scores
from verifier.engine.model.architecture import Config
from verifier.engine.model.shapes import SHAPES
from verifier.errors import BadInput, EngineFault, VerifierError

log = logging.getLogger(__name__)

CLOSED = "the engine is closed"
LINGER_SECONDS = 0.05  # for a batch to fill, if weights are streamed: each pass fetches them all again


class LocalEngine:
    """A `Scorer` with its own thread. The constructor returns once the model is loaded.

    It warms up afterwards, in steps, and only while no request waits.
    """

    def __init__(self, config: EngineConfig, random_shape: Config | None = None) -> None:
        self._changed = threading.Condition()
        self._arrived: list[Job] = []
        self._arrivals = count()
        self._stopped: str | None = None  # why no more requests are taken
        self._loop: Loop | None = None
        self._warm = False
        ready: Future[EngineInfo] = Future()
        self._thread = threading.Thread(
            target=self._run, args=(config, random_shape, ready), name="engine", daemon=True
        )
        self._thread.start()
        self._info = ready.result()
        atexit.register(self.close)  # a thread that is still inside torch would abort the interpreter's exit

    @classmethod
    def with_random_weights(
        cls,
        shape: str | Config,
        device: str | None = None,
        batch_tokens: int | None = None,
        prefix_cache_bytes: int | None = None,
        weight_memory: int | None = None,
    ) -> Self:
        """An engine for timing, over seeded weights of a named shape or of a config.json's content."""
        if isinstance(shape, str):
            if shape not in SHAPES:
                raise BadInput(f"there is no shape {shape!r}; the shapes are {', '.join(SHAPES)}")
            shape = SHAPES[shape]
        return cls(EngineConfig(Path(), device, None, batch_tokens, prefix_cache_bytes, weight_memory), shape)

    @property
    def info(self) -> EngineInfo:
        return self._info

    @property
    def broken(self) -> bool:
        """True after an error that only a new process can recover from."""
        return self._stopped not in (None, CLOSED)

    @property
    def warm(self) -> bool:
        """Whether no request could still have to wait for a kernel to compile."""
        return self._warm

    def wait_warm(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._warm or self._stopped)

    @property
    def runner(self) -> Runner:
        """For benchmarks and tests, while no request is pending. It waits for the warm-up."""
        self.wait_warm()
        return self._open_loop().runner

    @property
    def computed_tokens(self) -> int:
        """Tokens that went through the model, rather than coming from the prefix cache."""
        return self._open_loop().computed_tokens

    def submit(self, request: Request) -> Future[Scores]:
        future: Future[Scores] = Future()
        try:
            check_request(request, self._info)
            job = new_job(request, future, next(self._arrivals)) if len(request.output) else None
            with self._changed:
                if self._stopped:
                    raise EngineFault(self._stopped)
                if job:
                    self._arrived.append(job)
                    self._changed.notify_all()
                else:
                    future.set_result(no_scores(request))
        except VerifierError as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        """Fail whatever is pending, and release the model."""
        atexit.unregister(self.close)
        with self._changed:
            self._stopped = self._stopped or CLOSED
            self._changed.notify_all()
        if threading.current_thread() is not self._thread:
            self._thread.join()
            if self._info.stack["device"] == "cuda" and not self.broken:
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open_loop(self) -> Loop:
        if self._loop is None:
            raise EngineFault(self._stopped)
        return self._loop

    @torch.inference_mode()
    def _run(self, config: EngineConfig, random_shape: Config | None, ready: Future[EngineInfo]) -> None:
        # Loading happens here too, because cuDNN's plans and cuBLAS's handles belong to a thread.
        try:
            runner = load_runner(config, random_shape)
        except Exception as error:
            ready.set_exception(_start_failure(error))
            return
        memory = runner.memory
        loop = self._loop = Loop(runner, memory.batch_tokens)
        warming = runner.warm_up_steps(memory.batch_tokens)
        ready.set_result(
            EngineInfo(runner.vocab_size, runner.context_length, memory.batch_tokens, runner.stack, memory)
        )
        try:
            while self._admit(loop):
                if loop.idle:
                    self._warm_up(warming)
                else:
                    loop.step()
        except Exception as error:  # a device error is sticky, and any other leaves the batch in doubt
            log.exception("The engine stopped")
            with self._changed:
                self._stopped = f"the engine stopped after {type(error).__name__}: {error}"
                self._changed.notify_all()
        loop.jobs += self._arrived
        self._arrived, self._loop = [], None
        loop.fail_all(self._stopped or CLOSED)

    def _warm_up(self, steps: Iterator[None]) -> None:
        try:
            for _ in steps:
                if self._arrived or self._stopped:
                    return
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            log.warning("The warm-up ran out of memory, so full batches may be split: %s", error)
        with self._changed:
            self._warm = True
            self._changed.notify_all()

    def _admit(self, loop: Loop) -> bool:
        """Wait until there is something to do. False means stop."""
        with self._changed:
            self._changed.wait_for(lambda: self._arrived or self._stopped or not (loop.idle and self._warm))
            if self._arrived and loop.idle and loop.runner.memory.streamed_bytes:
                self._changed.wait_for(lambda: self._stopped or self._has_a_batch(), LINGER_SECONDS)
            if self._stopped:
                return False
            arrived, self._arrived = self._arrived, []
        for job in arrived:
            loop.admit(job)
        return True

    def _has_a_batch(self) -> bool:
        return sum(len(job.tokens) for job in self._arrived) >= self._info.batch_tokens


def _start_failure(error: Exception) -> Exception:
    if isinstance(error, VerifierError):
        return error
    cause = "the model does not fit in memory" if is_out_of_memory(error) else "the engine could not start"
    fault = EngineFault(f"{cause}: {type(error).__name__}: {error}")
    fault.__cause__ = error
    return fault
