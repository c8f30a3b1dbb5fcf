"""A vLLM server, called as the network's reference verifier calls it: one request for each Task."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from verifier.bench.workloads import Sequence
from verifier.engine.interface import Request, Scorer, Scores
from verifier.engine.remote.vllm import VllmClient, VllmServer


@dataclass
class Against:
    """How far its values lie from ours, on the same Tasks."""

    version: str
    concurrency: int
    tokens: int
    mean_difference: float  # absolute, of an output token's logprob
    largest_difference: float
    top_k_overlap: float  # the share of our K best ids that are among its K best


class Server:
    def __init__(self, url: str, repo_id: str, top_k: int, concurrency: int) -> None:
        self._client, self._top_k, self._concurrency = (
            VllmClient(VllmServer(url, repo_id)),
            top_k,
            concurrency,
        )
        self._model, _ = self._client.served()

    def close(self) -> None:
        self._client.close()

    def seconds(self, sequences: list[Sequence]) -> float:
        start = time.perf_counter()
        self._score(sequences)
        return time.perf_counter() - start

    def compare(self, engine: Scorer, sequences: list[Sequence]) -> Against:
        theirs = self._score(sequences)
        ours = [engine.submit(Request(*sequence, self._top_k)).result() for sequence in sequences]
        pairs = list(zip(ours, theirs, strict=True))
        apart = np.concatenate([np.abs(one.logprob - other.logprob) for one, other in pairs])
        shared = np.concatenate([(a.top_ids[:, :, None] == b.top_ids[:, None]).any(2) for a, b in pairs])
        figures = map(float, (apart.mean(), apart.max(), shared.mean()))
        return Against(self._client.version(), self._concurrency, len(apart), *figures)

    def _score(self, sequences: list[Sequence]) -> list[Scores]:
        def prefill(sequence: Sequence) -> Scores:
            return self._client.prefill(self._model, Request(*sequence, self._top_k))

        with ThreadPoolExecutor(self._concurrency) as callers:
            return list(callers.map(prefill, sequences))
