"""The chain's REST gateway, over several endpoints. Answers never go back in time."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeVar

import httpx
from pydantic import BaseModel, ValidationError, create_model

from verifier.errors import BadInput, Unavailable, VerifierError
from verifier.network.chain.views import Block, at
from verifier.network.errors import Malformed, NotYet, TransactionRejected, quote
from verifier.network.hedge import cancel, hedge
from verifier.network.http import describe, new_client, read_body
from verifier.protocol.records import Record, explain, json_value

BLOCKS = "/cosmos/base/tendermint/v1beta1/blocks"
MAX_ANSWER_BYTES = 8 << 20
MAX_BLOCK_BYTES = 64 << 20  # a block comes with all its transactions, twice
HEDGE_SECONDS = 0.5
SURVEY_SECONDS = 2.0
UNKNOWN, INVALID_ARGUMENT, NOT_FOUND, FAILED_PRECONDITION = 2, 3, 5, 9  # gRPC codes

T = TypeVar("T")


class _Status(Record):
    code: int
    message: str = ""


@cache
def _holder(kind: Any, keys: tuple[str, ...]) -> type[BaseModel]:
    return create_model("Answer", __base__=Record, value=(kind, at(*keys)))


def parse(data: bytes, kind: type[T], *keys: str) -> T:
    """The value under `keys` of a JSON document, or the whole of it."""
    model: Any = kind
    if keys:
        model = _holder(model, keys)
    try:
        parsed = model.model_validate(json_value(data), extra="ignore")
    except ValidationError as error:
        raise Malformed(f"the answer is malformed: {quote(explain(error))}") from None
    value: T = parsed.value if keys else parsed
    return value


@dataclass(eq=False)
class _Endpoint:
    url: httpx.URL = field(repr=False)
    height: int | None = None  # None until it has shown the right chain id, and again after a failure
    survey: asyncio.Task[None] | None = None

    @property
    def name(self) -> str:
        """Without the path or password, where providers put access keys."""
        return self.url.netloc.decode()


@dataclass(frozen=True)
class _Answer:
    code: int
    message: str
    body: bytes


class Gateway:
    """An endpoint that is down, slow, on another chain or behind the others is passed over."""

    def __init__(
        self,
        urls: Sequence[str],
        chain_id: str | None,
        timeout: float,
        transport: httpx.AsyncBaseTransport | None,
    ) -> None:
        if not urls:
            raise BadInput("no chain endpoint is set")
        self.chain_id = chain_id
        self.head: Block | None = None  # the highest block seen on any endpoint
        self._endpoints = [_Endpoint(_checked_url(url)) for url in urls]
        self._timeout = timeout
        self._client = new_client(transport=transport)
        self._state_height = 0
        self._next_survey = 0.0

    async def close(self) -> None:
        await cancel(*(endpoint.survey for endpoint in self._endpoints if endpoint.survey))
        await self._client.aclose()

    async def latest_block(self) -> Block:
        async def attempt(endpoint: _Endpoint) -> Block:
            block = await self._probe(endpoint)
            self._prefer(endpoint)
            return block

        # One endpoint alone cannot show that it is stuck, so the spare ones are asked now and then.
        if self.head and time.monotonic() >= self._next_survey:
            self._next_survey = time.monotonic() + SURVEY_SECONDS
            for endpoint in self._endpoints[1:]:
                if not endpoint.survey or endpoint.survey.done():
                    endpoint.survey = asyncio.create_task(self._survey(endpoint))
        return await hedge(tuple(self._endpoints), attempt, HEDGE_SECONDS, _all_failed)

    async def query(
        self,
        path: str,
        kind: type[T],
        *keys: str,
        params: Mapping[str, str] | None = None,
        post: object = None,
    ) -> T | None:
        """None if the chain has no such row. Raises NotYet, or TransactionRejected for a `post`."""

        async def attempt(endpoint: _Endpoint) -> T | _Answer:
            if endpoint.height is None or endpoint.height < self._least_height():
                await self._probe(endpoint)
            answer = await self._request(endpoint, path, params, post)
            refusals = (NOT_FOUND, FAILED_PRECONDITION, *((UNKNOWN, INVALID_ARGUMENT) if post else ()))
            if answer.code and answer.code not in refusals:
                raise Unavailable(f"code {answer.code}: {answer.message}")
            outcome = answer if answer.code else parse(answer.body, kind, *keys)
            self._prefer(endpoint)
            return outcome

        outcome = await hedge(tuple(self._endpoints), attempt, HEDGE_SECONDS, _all_failed)
        if not isinstance(outcome, _Answer):
            return outcome
        if post:
            raise TransactionRejected(f"the chain refused the transaction: {outcome.message}")
        if outcome.code == FAILED_PRECONDITION:
            raise NotYet(f"the chain is not that far yet: {outcome.message}")
        return None

    def _prefer(self, endpoint: _Endpoint) -> None:
        self._endpoints.sort(key=lambda other: other is not endpoint)

    def _least_height(self) -> int:
        """The application can be one block behind consensus, and so can a healthy endpoint."""
        return max(self._state_height, self.head.height - 1 if self.head else 0)

    async def _survey(self, endpoint: _Endpoint) -> None:
        try:
            await self._probe(endpoint)
        except Unavailable:
            endpoint.height = None

    async def _probe(self, endpoint: _Endpoint) -> Block:
        least = self._least_height()
        answer = await self._request(endpoint, f"{BLOCKS}/latest")
        if answer.code:
            raise Unavailable(f"it has no latest block: {answer.message}")
        block = parse(answer.body, Block, "block", "header")
        self.chain_id = self.chain_id or block.chain_id
        if block.chain_id != self.chain_id:
            endpoint.height = None
            raise Unavailable(f"it serves the chain {quote(block.chain_id)}, not {quote(self.chain_id)}")
        endpoint.height = block.height
        _require_fresh(block.height, least)
        if not self.head or block.height > self.head.height:
            self.head = block
        return self.head

    async def _request(
        self, endpoint: _Endpoint, path: str, params: Mapping[str, str] | None = None, post: object = None
    ) -> _Answer:
        least, is_block = self._least_height(), path.startswith(BLOCKS)
        url = endpoint.url.copy_with(path=endpoint.url.path.rstrip("/") + path).copy_merge_params(
            params or {}
        )
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._client.stream(
                    "POST" if post else "GET", url, json=post, timeout=self._timeout
                ) as response,
            ):
                body = await read_body(response, MAX_BLOCK_BYTES if is_block else MAX_ANSWER_BYTES)
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            endpoint.height = None
            raise Unavailable(describe(error)) from None
        headers = response.headers
        stated = headers.get("x-cosmos-block-height") or headers.get(
            "grpc-metadata-x-cosmos-block-height", ""
        )
        if path.startswith("/TrueOpen/") and stated.isdecimal() and len(stated) < 20 and int(stated):
            _require_fresh(int(stated), least)
            endpoint.height = max(endpoint.height or 0, int(stated))
            self._state_height = max(self._state_height, int(stated))
        return _answer(response.status_code, body)


def _answer(http_status: int, body: bytes) -> _Answer:
    if http_status == 200:
        return _Answer(0, "", body)
    try:
        status = parse(body, _Status)
    except Malformed:
        # A proxy's own 404 must not be read as a row that the chain lacks.
        raise Unavailable(f"HTTP status {http_status}") from None
    # A gateway that queries through ABCI keeps the real code only in the text.
    code = FAILED_PRECONDITION if "code = FailedPrecondition" in status.message else status.code
    return _Answer(code or UNKNOWN, quote(status.message), b"")


def _require_fresh(height: int, least: int) -> None:
    if height < least:
        raise Unavailable(f"it lags at height {height}, and we have seen {least}")


def _checked_url(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.raw_host or (url.port or 0) > 65535:
        raise BadInput("a chain endpoint must be an http:// or https:// URL of the REST gateway")
    return url


def _all_failed(causes: Mapping[_Endpoint, VerifierError]) -> Unavailable:
    reasons = "; ".join(f"{endpoint.name}: {cause}" for endpoint, cause in causes.items())
    return Unavailable(f"no chain endpoint answered ({reasons})")
