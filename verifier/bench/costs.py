"""Two costs that are too small to read off a whole run: the host's work, and the assessment's."""

from concurrent.futures import Future
from dataclasses import replace

import numpy as np
import torch

from verifier.bench.tasks import made_up_scores
from verifier.bench.timing import seconds
from verifier.bench.workloads import Tokens
from verifier.engine.batching.head import Reduced, join, reduce_chunks, slice_rows, to_scores
from verifier.engine.batching.job import Chunk, check_request, new_job
from verifier.engine.device import prepare
from verifier.engine.interface import EngineInfo, Request, Sampling, Scores
from verifier.engine.model.selftest import choose_head_kernels

TRIALS = 9


class HostOnly:
    """A scorer that does the engine's own work on the host, over made-up results, and runs no model."""

    def __init__(self, info: EngineInfo) -> None:
        self.info = info

    def submit(self, request: Request) -> Future[Scores]:
        future: Future[Scores] = Future()
        check_request(request, self.info)
        new_job(request, future, 0)
        scores = made_up_scores(request.output, request.top_k, self.info.vocab_size)
        top, ids = torch.from_numpy(scores.top_logprob), torch.from_numpy(scores.top_ids.astype(np.int32))
        probes = None if request.probe_ids is None else top[:, :1].expand(request.probe_ids.shape)
        sums = torch.tensor([2.0, 1, 0, 0, 0, 2, 0]).expand(len(top), -1)
        draws = torch.cat([sums, top[:, :1] - top, ids], 1) if request.sampling else None
        reduced = Reduced(ids[:, 0], top[:, :1], top, ids, -top[:, 0], probes, draws)
        future.set_result(join([to_scores(reduced, request)]))
        return future

    def close(self) -> None:
        """It holds nothing."""


@torch.inference_mode()
def assessment_seconds(
    tokens: Tokens, info: EngineInfo, device: torch.device, dtype: torch.dtype, top_k: int
) -> float:
    """What K probes and the draws add to the head, for one generated token."""
    rows = min(slice_rows(info.vocab_size, device), 512)
    logits = torch.randn(rows, info.vocab_size, device=device, dtype=dtype)
    ops, _ = choose_head_kernels(prepare(device), info.vocab_size, device, dtype)
    plain = Request(tokens.ids(1), tokens.ids(rows), top_k)
    assessed = replace(
        plain, probe_ids=tokens.ids(rows * top_k).reshape(rows, -1), sampling=Sampling(0.7, top_k, 0.9)
    )

    def timed(request: Request) -> float:
        chunks = [Chunk(new_job(request, Future(), 0), 0, rows)]
        return seconds(lambda: reduce_chunks(ops, chunks, logits, lambda x: x, rows), device)

    # The best of each, because one interruption would swamp so small a difference.
    with_them, without = np.min([(timed(assessed), timed(plain)) for _ in range(TRIALS)], axis=0)
    return float(with_them - without) / rows
