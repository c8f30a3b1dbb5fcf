"""A request on its way through the engine."""

import math
from concurrent.futures import Future
from dataclasses import astuple, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from verifier.engine.digests import prefix_digests
from verifier.engine.interface import EngineInfo, Ids, Request, Scores
from verifier.engine.model.batch import Recurrence
from verifier.errors import BadInput
from verifier_kernels.twins import BLOCK


@dataclass(eq=False)
class Job:
    request: Request
    future: Future[Scores]
    order: tuple[int, int]  # deadline, then arrival
    tokens: Ids  # what the model reads: the last output token predicts nothing that is scored
    keys: list[bytes]  # per whole block, a digest of every token up to its end

    done: int = 0  # tokens launched so far
    history: Tensor | None = None
    recurrence: Recurrence | None = None
    parts: list[Scores] = field(default_factory=list)
    attempt: int = 0  # results of an earlier attempt are ignored
    reused: bool = False  # this attempt began from the prefix cache
    may_reuse: bool = True

    @property
    def first_scored(self) -> int:
        """Row t predicts token t + 1, so the head begins at the last prompt row."""
        return len(self.request.prompt) - 1

    def restart(self) -> None:
        self.done, self.history, self.recurrence, self.parts, self.reused = 0, None, None, [], False
        self.attempt += 1


class Chunk(NamedTuple):
    """The positions of a job that one batch computes."""

    job: Job
    start: int  # past `job.done` when the prefix cache holds what lies between
    stop: int
    save_state: bool = False  # a hybrid model's recurrent state at `stop` goes into the cache

    @property
    def scored(self) -> range:
        return range(min(max(self.start, self.job.first_scored), self.stop), self.stop)

    @property
    def outputs(self) -> slice:
        """The output tokens that the scored rows predict."""
        return slice(self.scored.start - self.job.first_scored, self.stop - self.job.first_scored)


def new_job(request: Request, future: Future[Scores], arrival: int) -> Job:
    tokens = np.concatenate([request.prompt, request.output[:-1]]).astype(np.uint32)
    return Job(request, future, (request.deadline, arrival), tokens, prefix_digests(tokens, BLOCK))


def check_request(request: Request, info: EngineInfo) -> None:
    _check_ids("prompt", request.prompt, 1, info.vocab_size)
    _check_ids("output", request.output, 1, info.vocab_size)
    if not len(request.prompt):
        raise BadInput("the prompt is empty, so nothing predicts the first output token")
    if request.tokens > info.context_length:
        raise BadInput(f"{request.tokens} tokens do not fit the model's context of {info.context_length}")
    if not 0 <= request.top_k <= info.vocab_size:
        raise BadInput(f"top_k is {request.top_k}, but the vocabulary has {info.vocab_size} tokens")
    if request.probe_ids is not None:
        _check_ids("probe list", request.probe_ids, 2, info.vocab_size)
        if len(request.probe_ids) != len(request.output):
            raise BadInput(f"{len(request.output)} output tokens but {len(request.probe_ids)} rows of probes")
    if sampling := request.sampling:
        numbers = (x for x in astuple(sampling) if not isinstance(x, tuple))
        if not all(0 <= id < info.vocab_size for id, _ in sampling.logit_bias):
            raise BadInput("logit_bias names a token outside the vocabulary")
        if not all(map(math.isfinite, (*numbers, *(bias for _, bias in sampling.logit_bias)))):
            raise BadInput("a sampling setting is not a finite number")
        if sampling.temperature < 0 or sampling.repetition_penalty <= 0:
            raise BadInput("temperature must not be negative, and repetition_penalty must be positive")


def _check_ids(name: str, ids: NDArray[Any], dimensions: int, vocab_size: int) -> None:
    if not isinstance(ids, np.ndarray) or ids.ndim != dimensions or (ids.size and ids.dtype.kind not in "iu"):
        raise BadInput(f"the {name} is not a {dimensions}-dimensional array of token ids")
    if ids.size and (ids.min() < 0 or ids.max() >= vocab_size):
        raise BadInput(f"the {name} holds a token id outside the vocabulary of {vocab_size}")
