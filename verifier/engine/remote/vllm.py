"""Scoring through a vLLM server that the user trusts, by its `prompt_logprobs`."""

import logging
import os
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count
from queue import PriorityQueue
from typing import Any

import httpx
from pydantic_core import from_json

from verifier.engine.interface import EngineConfig, EngineInfo, Request, Scores, settle
from verifier.engine.remote.listed import scores_from_rows
from verifier.engine.remote.replica import CLOSED, portable
from verifier.errors import BadInput, EngineFault, VerifierError
from verifier.files import read_json

log = logging.getLogger(__name__)

KEY_VARIABLE = "VLLM_API_KEY"  # vLLM's own
IN_FLIGHT = 8  # enough for the server to batch, and few enough that deadlines still order the rest
BATCH_TOKENS = 16_384
HEALTH_SECONDS, ASK_SECONDS, SCORE_SECONDS = 2.0, 20.0, 1800.0
IDLE_SECONDS = 3.0  # vLLM closes a connection after five, and a request sent just then would be lost
ENTRY_BYTES, OTHER_BYTES = 512, 1 << 20  # the most that an answer may take for each listed token, and besides


@dataclass(frozen=True, repr=False)
class VllmServer:
    """Called with an EngineConfig, as any engine's builder is. It can be pickled."""

    url: str
    repo_id: str

    def __post_init__(self) -> None:
        try:
            address = httpx.URL(self.url)
        except httpx.InvalidURL:
            address = httpx.URL()
        if address.scheme not in ("http", "https") or not address.host:
            raise BadInput("the vLLM server's URL must begin with http:// or https://, and name a host")

    def __call__(self, config: EngineConfig) -> "VllmEngine":
        return VllmEngine(self, config)


class VllmClient:
    """The server's calls. Its errors name neither a password nor a token."""

    def __init__(self, server: VllmServer) -> None:
        url, key = httpx.URL(server.url), os.environ.get(KEY_VARIABLE)
        self.name, self._repo_id = f"the vLLM server at {url.netloc.decode()}", server.repo_id
        self._http = httpx.Client(
            # httpx logs each request's URL whole, so the password travels apart from it.
            base_url=url.copy_with(userinfo=b"", path=url.path.rstrip("/").removesuffix("/v1")),
            auth=(url.username, url.password) if url.userinfo else None,
            headers={"authorization": f"Bearer {key.strip()}"} if key else {},
            limits=httpx.Limits(keepalive_expiry=IDLE_SECONDS),
            verify=httpx.create_ssl_context(),
            trust_env=False,  # prompts go to no proxy
        )

    def close(self) -> None:
        self._http.close()

    def served(self) -> tuple[str, int | None]:
        """The name that it serves our model under, and the longest sequence that it takes."""
        try:
            models = self._call("/v1/models")["data"]
            for model in models:
                # An adapter has its base model as its parent, and is another model.
                names = str(model["id"]).lower(), str(model.get("root")).lower()
                if self._repo_id.lower() in names and not model.get("parent"):
                    return model["id"], model.get("max_model_len")
        except (LookupError, TypeError, AttributeError):
            raise BadInput(f"{self.name} does not list its models as vLLM does") from None
        raise BadInput(
            f"{self.name} serves {[model['id'] for model in models[:3]]!r:.200}, not {self._repo_id}. "
            f"If that is the same model, start it with --served-model-name {self._repo_id}"
        )

    def version(self) -> str:
        try:
            return f"{self._call('/version')['version']:.40}"
        except (VerifierError, LookupError, TypeError, ValueError):  # a gateway may pass /v1 alone
            return "unknown"

    def prefill(self, model: str, request: Request) -> Scores:
        """The call that the network's reference verifier makes: the whole sequence as a prompt."""
        ids, width = [*request.prompt.tolist(), *request.output.tolist()], max(1, request.top_k)
        body = {"model": model, "prompt": ids, "prompt_logprobs": width, "max_tokens": 1, "temperature": 0}
        answer = self._call("/v1/completions", body, len(ids) * (width + 1) * ENTRY_BYTES)
        try:
            rows = answer["choices"][0]["prompt_logprobs"]
            if len(rows) != len(ids):
                raise EngineFault(f"{self.name} scored {len(rows):,} tokens of {len(ids):,}")
            return scores_from_rows(rows[len(request.prompt) :], request)
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            raise EngineFault(f"{self.name} gave no whole prompt_logprobs") from None

    def _call(self, path: str, body: object = None, allowance: int = 0) -> Any:
        timeout = httpx.Timeout(ASK_SECONDS, read=SCORE_SECONDS if body else ASK_SECONDS)
        data = bytearray()
        try:
            with self._http.stream("POST" if body else "GET", path, json=body, timeout=timeout) as response:
                for part in response.iter_bytes():
                    data += part
                    if len(data) > allowance + OTHER_BYTES:
                        raise EngineFault(f"{self.name} sent a longer answer than the request can have")
        except (httpx.HTTPError, RuntimeError) as error:  # the second once we have closed
            raise EngineFault(f"{self.name} did not answer: {type(error).__name__}") from None
        if response.status_code in (401, 403):
            raise BadInput(f"{self.name} wants a key that we did not give; put it in {KEY_VARIABLE}")
        if not response.is_success:
            raise EngineFault(f"{self.name} answered {response.status_code}{_cause(bytes(data))}")
        try:
            return from_json(data)
        except ValueError:
            raise EngineFault(f"{self.name} did not answer in JSON") from None


def _cause(refusal: bytes) -> str:
    """Never the server's own words, which may repeat the prompt."""
    if b"max allowed" in refusal:
        return ": it lists fewer logprobs than the Profile compares, so raise its --max-logprobs"
    if b"maximum context length" in refusal or b"maximum model length" in refusal:
        return ": the Task is longer than its --max-model-len"
    return "; its own log has the cause"


class VllmEngine:
    def __init__(self, server: VllmServer, config: EngineConfig) -> None:
        from verifier.engine.model.foreign import context_length, transformers_config

        self._client = VllmClient(server)
        self._model, longest = served = self._client.served()
        # The context is the model's own: a Task that only this server cannot take is no fault of its Worker.
        settings = transformers_config(read_json(config.model_dir / "config.json")).get_text_config()
        context, stack = context_length(settings), {"decoder": "vllm", "vllm": self._client.version()}
        limit = min(context, (longest or context) - 1)  # vLLM must have room to generate one token
        self.info = EngineInfo(settings.vocab_size, context, BATCH_TOKENS, stack, server_limit=limit)
        self.broken = self.away = False
        self._queue: PriorityQueue[tuple[float, int, Request | None, Future[Scores]]] = PriorityQueue()
        self._arrivals, self._closed, self._lock = count(), threading.Event(), threading.Lock()
        for work in (lambda: self._watch(served), *[self._work] * IN_FLIGHT):
            threading.Thread(target=work, name="vllm", daemon=True).start()

    def submit(self, request: Request) -> Future[Scores]:
        from verifier.engine.batching.job import check_request

        future: Future[Scores] = Future()
        try:
            check_request(request, self.info)
            with self._lock:
                if self._closed.is_set():
                    raise EngineFault(CLOSED)
                self._queue.put((request.deadline, next(self._arrivals), request, future))
        except VerifierError as error:
            future.set_exception(error)
        return future

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for _ in range(IN_FLIGHT):
                self._queue.put((float("inf"), next(self._arrivals), None, Future()))
        self._client.close()

    def _work(self) -> None:
        while True:
            *_, request, future = self._queue.get()
            if request is None:
                return
            if not future.cancelled():
                try:
                    settle(future, self._client.prefill(self._model, request))
                except Exception as error:
                    settle(future, portable(error))

    def _watch(self, served: tuple[str, int | None]) -> None:
        """A node must raise no hand on a server that has stopped, or has come back as something else.

        Silence ends no request: a server that is writing out a long answer hears nothing else meanwhile.
        """
        while not self._closed.wait(HEALTH_SECONDS):
            try:
                self.broken |= self._client.served() != served
                self.broken |= self.away and self._client.version() not in (
                    self.info.stack["vllm"],
                    "unknown",
                )
                self.away = False
            except EngineFault as error:
                if not (self.away or self._closed.is_set()):
                    log.warning("The engine is not ready: %s", error)
                self.away = True
            except BadInput:
                self.broken = True
