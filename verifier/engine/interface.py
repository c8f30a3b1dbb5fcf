"""What the rest of the node knows of an engine: requests in, scores out, and no torch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from verifier.engine.sizes import size_text
from verifier.errors import VerifierError

T = TypeVar("T")
Ids = NDArray[np.uint32]
Floats = NDArray[np.float32]
# Block FP8 weights as they are stored, or rounded again under scales that are powers of two, as vLLM has
# them when it runs DeepGEMM.
Fp8Scales = Literal["stored", "power-of-two"]

BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
GREEDY_BELOW = 1e-5  # vLLM's threshold for the temperature


@dataclass(frozen=True)
class EngineConfig:
    model_dir: Path
    device: str | None = None  # CUDA where there is one
    dtype: str | None = None  # the checkpoint's own
    batch_tokens: int | None = None  # the most tokens in one forward pass; chosen by device
    prefix_cache_bytes: int | None = None  # chosen by device; 0 turns reuse off
    weight_memory: int | None = None  # the most bytes of weights kept on the device; by default, what fits
    fp8_scales: Fp8Scales = "stored"


@dataclass(frozen=True)
class MemoryPlan:
    """Where one model's weights stay, and what that leaves for Tasks. Sizes are in bytes."""

    device: str
    free_bytes: int  # what the device had free before the load
    resident_bytes: int  # weights that stay on the device
    host_bytes: int  # weights that a GPU fetches from host memory for every batch
    file_bytes: int  # weights that are read from the model's files for every batch
    working_bytes: int  # one batch's activations and logits, and the streamed layers that are in use
    cache_bytes: int  # the most that the prefix cache may hold
    batch_tokens: int
    longest_task: int  # prompt and output tokens, at most the model's context; 0 if nothing fits

    @property
    def streamed_bytes(self) -> int:
        return self.host_bytes + self.file_bytes

    @property
    def weight_bytes(self) -> int:
        return self.resident_bytes + self.streamed_bytes

    def __str__(self) -> str:
        places = {
            f"stay on {self.device}": self.resident_bytes,
            "are streamed from host memory": self.host_bytes,
            "are streamed from the files": self.file_bytes,
        }
        weights = ", ".join(f"{size_text(size)} {place}" for place, size in places.items() if size)
        return (
            f"of the weights, {weights}; with {size_text(self.free_bytes)} free, "
            f"the longest Task that fits has {self.longest_task:,} tokens"
        )


@dataclass(frozen=True)
class EngineInfo:
    vocab_size: int  # rows of the head, which may exceed the tokenizer's size
    context_length: int
    batch_tokens: int
    stack: dict[str, str]  # the device type and versions that decide the bits of a result
    memory: MemoryPlan | None = None  # None for a server whose memory is not ours to plan
    server_limit: int | None = None  # the most tokens that such a server takes

    @property
    def longest_task(self) -> int:
        """What to promise. A longer Task within the context is sound, and is still tried."""
        return self.memory.longest_task if self.memory else self.server_limit or self.context_length


@dataclass(frozen=True)
class Sampling:
    """How the tokens were said to be drawn, with vLLM's meaning for each setting."""

    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    min_p: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()  # distinct ids, and what is added before the penalties
    repetition_in_prompt: bool = True  # otherwise that penalty counts the output alone
    penalty_window: int = 0  # if set, all three penalties count this many latest tokens, the prompt's too

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def moves_logits(self) -> bool:
        """Whether the sampler may order the tokens otherwise than the model does."""
        return self.has_penalties or bool(self.logit_bias)


@dataclass(frozen=True)
class Request:
    """One sequence to teacher-force. It never holds a Worker's logprobs."""

    prompt: Ids  # [p], p >= 1
    output: Ids  # [n], n >= 0
    top_k: int
    probe_ids: Ids | None = None  # [n, W]: further ids whose logprobs are wanted, all in the vocabulary
    sampling: Sampling | None = None  # asks for `Scores.draws`
    deadline: int = 0  # lower runs first; equal deadlines run in order of arrival

    @property
    def tokens(self) -> int:
        return len(self.prompt) + len(self.output)


@dataclass(frozen=True)
class Draws:
    """Where each emitted token stood after bias, penalties and temperature, before any truncation.

    A greedy request is described at temperature 1. Arrays are [n] unless noted.
    """

    logprob: Floats
    mass_below: Floats  # summed probability of the strictly less likely tokens
    mass_above: Floats  # summed probability of the strictly more likely tokens
    count_above: Ids  # how many those are
    gap: Floats  # the best logit less the emitted token's, after penalties and before temperature
    top_k_mass: Floats  # summed probability of the `Sampling.top_k` best tokens; 1 when that is off
    mass_before: Floats  # summed probability of the tokens with a lower id
    top_ids: Ids  # [n, K]: the best tokens after penalties, the lowest id first among equals
    top_gap: Floats  # [n, K]: how far each of those trails the best, as `gap` does


@dataclass(frozen=True)
class Scores:
    """Raw logprobs, one row per output token. The first four arrays never depend on probes or sampling."""

    logprob: Floats  # [n]
    rank: Ids  # [n]: the place in `top_ids` from 1, or 0 outside it
    top_ids: Ids  # [n, K]: best first; among ties the emitted token, then the lowest id
    top_logprob: Floats  # [n, K]
    probe_logprob: Floats | None = None  # [n, W]
    draws: Draws | None = None


class Scorer(Protocol):
    """An engine in this process, in a supervised one, or on a cluster."""

    @property
    def info(self) -> EngineInfo: ...

    def submit(self, request: Request) -> Future[Scores]:
        """Queue a request, from any thread. The future fails with EngineFault or BadInput."""

    def close(self) -> None: ...


def settle(future: Future[T], outcome: T | VerifierError) -> None:
    """Futures stay pending until now, so that a long request can be cancelled between its chunks."""
    if not future.set_running_or_notify_cancel():
        return
    if isinstance(outcome, VerifierError):
        future.set_exception(outcome)
    else:
        future.set_result(outcome)


@dataclass(frozen=True)
class Weightless:
    """Marks the builder of an engine that has its own weights, so that we need not download or hash them."""

    build: Callable[[EngineConfig], Scorer]

    def __call__(self, config: EngineConfig) -> Scorer:
        return self.build(config)


def score_in_order(
    scorer: Callable[[], Scorer], work: Iterable[tuple[T, Request | None]]
) -> Iterator[tuple[T, Future[Scores] | None]]:
    """Keep a few batches in flight and yield in order, so that host work overlaps the next batch.

    An item with no request passes through in its place, and `scorer` is not called until there
    is a request, so it may load the model. Memory does not grow with `work`.
    """
    window: deque[tuple[T, Future[Scores] | None, int]] = deque()
    in_flight = limit = 0
    for item, request in work:
        future, cost = None, 64
        if request:
            future, cost, limit = scorer().submit(request), request.tokens, 3 * scorer().info.batch_tokens
        window.append((item, future, cost))
        in_flight += cost
        while window and in_flight - window[0][2] >= limit:
            oldest, future, cost = window.popleft()
            in_flight -= cost
            yield oldest, future
    for item, future, _ in window:
        yield item, future
