"""The samplers that we can replay. To add one, write its noise in `race.py` and list it here."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial

import numpy as np

from verifier.protocol.layouts import Array
from verifier.task.assessment.seed import race
from verifier.task.assessment.seed.contest import Contest
from verifier.task.assessment.seed.replay import Replay
from verifier.task.assessment.seed.walk import walk


class Strays(Enum):
    """How an honest engine can follow this noise and still emit tokens that it rules out."""

    FOR_GOOD = auto()  # it uses up a stream, and once out of step it stays so
    AT_TIMES = auto()  # it hashes the position, and comes back after a speculative draft or a change of batch
    UNKNOWN = auto()  # our own reading may be wrong


@dataclass(frozen=True)
class Sampler:
    name: str
    replay: Callable[[Contest], Replay]
    strays: Strays
    has_vllm_penalties: bool = True


def _by_id(luck: Callable[[Contest], Array]) -> Callable[[Contest], Replay]:
    return lambda contest: race.race(contest, luck(contest))


def _by_rank(luck: Callable[[Contest, Array], Array]) -> Callable[[Contest], Replay]:
    return lambda contest: race.race_by_rank(contest, luck(contest, np.arange(contest.ids.shape[1] - 1)))


def _llama_cpp(name: str, *, with_defaults: bool, skips: bool) -> Sampler:
    replay = partial(walk, with_defaults=with_defaults, skips=skips)
    return Sampler(name, replay, Strays.UNKNOWN if skips else Strays.FOR_GOOD, has_vllm_penalties=False)


# The likeliest and cheapest first, since the search ends at one that fits.
SAMPLERS = (
    Sampler("vLLM's Murmur hash", _by_id(race.vllm_murmur), Strays.AT_TIMES),
    Sampler("vLLM's flipped Philox hash", _by_id(race.vllm_philox_flipped), Strays.AT_TIMES),
    Sampler("vLLM's Philox hash", _by_id(race.vllm_philox), Strays.AT_TIMES),
    Sampler("vLLM's 64-bit Philox hash", _by_id(race.vllm_philox_64), Strays.AT_TIMES),
    Sampler("torch's CUDA race (untried)", _by_id(race.torch_cuda), Strays.UNKNOWN),
    Sampler("SGLang's Murmur hash", _by_id(race.sglang_murmur), Strays.AT_TIMES, False),
    Sampler("SGLang's Murmur hash of ranks", _by_rank(race.sglang_murmur), Strays.AT_TIMES, False),
    Sampler("SGLang's first hash", _by_id(race.sglang_primes), Strays.UNKNOWN, False),
    Sampler("SGLang's first hash of ranks", _by_rank(race.sglang_primes), Strays.UNKNOWN, False),
    _llama_cpp("llama.cpp", with_defaults=False, skips=False),
    _llama_cpp("llama.cpp with its server's defaults", with_defaults=True, skips=False),
    _llama_cpp("llama.cpp, skipping forced tokens", with_defaults=False, skips=True),
    _llama_cpp(
        "llama.cpp with its server's defaults, skipping forced tokens", with_defaults=True, skips=True
    ),
    Sampler("torch's CPU race", _by_id(race.torch_cpu), Strays.FOR_GOOD),
)
