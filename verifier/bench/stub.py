"""A replica that only takes time. It imports no torch, so that dozens fit on one machine."""

import threading
import time
from concurrent.futures import Future
from queue import SimpleQueue

from verifier.engine.interface import EngineConfig, EngineInfo, Request, Scores, settle


class FixedDelay:
    """A Scorer that serves one request at a time at a fixed rate, from answers keyed by their output ids."""

    def __init__(
        self, info: EngineInfo, tokens_per_second: float, answers: dict[bytes, Scores], _: EngineConfig
    ) -> None:
        self.info, self._rate, self._answers = info, tokens_per_second, answers
        self._queue = SimpleQueue[tuple[float, Request, Future[Scores]] | None]()
        threading.Thread(target=self._serve, daemon=True).start()

    def submit(self, request: Request) -> Future[Scores]:
        future: Future[Scores] = Future()
        self._queue.put((time.monotonic(), request, future))
        return future

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        free_at, unread = 0.0, next(iter(self._answers.values()))  # for the request that times the replica
        for arrived, request, future in iter(self._queue.get, None):
            # A GPU keeps its pace however late this thread wakes.
            free_at = max(free_at, arrived) + request.tokens / self._rate
            time.sleep(max(0, free_at - time.monotonic()))
            settle(future, self._answers.get(request.output.tobytes(), unread))
