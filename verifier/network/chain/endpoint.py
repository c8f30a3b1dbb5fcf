"""One REST endpoint of the chain. Whatever goes wrong with it is Unavailable, and names no secret."""

import asyncio
import re
from base64 import b64encode
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeVar
from urllib.parse import quote as percent_encode
from urllib.parse import urlencode

import httpx
from pydantic import BaseModel, ValidationError, create_model

from verifier.errors import BadInput, Unavailable
from verifier.network.chain.views import at
from verifier.network.errors import Malformed, quote
from verifier.network.http import HEADERS, describe, read_body
from verifier.protocol.records import Record, explain, json_value

BLOCKS = "/cosmos/base/tendermint/v1beta1/blocks"
MAX_ANSWER_BYTES = 8 << 20
MAX_BLOCK_BYTES = 64 << 20  # a block comes with all its transactions, twice
UNKNOWN, INVALID_ARGUMENT, NOT_FOUND, FAILED_PRECONDITION = 2, 3, 5, 9  # gRPC codes
HEIGHT_HEADER = "x-cosmos-block-height"

T = TypeVar("T")
_parsed = lru_cache(1024)(httpx.URL)  # a duty polls the same few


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


def check_endpoint(text: str) -> httpx.URL:
    """The message never repeats the text, which may hold a password."""
    try:
        url = httpx.URL(text)
    except (httpx.InvalidURL, UnicodeError):
        url = httpx.URL()
    if "@" in text and (not url.userinfo or b"@" in url.raw_path or "@" in url.fragment):
        raise BadInput("in a chain endpoint's password, write / as %2F, ? as %3F and # as %23")
    if url.scheme not in ("http", "https") or not url.raw_host or not 0 <= (url.port or 0) <= 65535:
        raise BadInput("a chain endpoint must be an http:// or https:// URL of the REST gateway")
    return url


@dataclass(frozen=True)
class RestRequest:
    path: str
    params: Mapping[str, str] | None = None
    post: object = None
    height: int = 0  # of the state to read, if not the latest


@dataclass(frozen=True)
class RestAnswer:
    code: int  # gRPC's; 0 is success
    message: str
    body: bytes
    height: int | None  # of the state that was read, where the endpoint says


class RestEndpoint:
    """It uses the transport bare. An httpx client would log each URL, and takes much of a poll's time."""

    def __init__(self, text: str, transport: httpx.AsyncBaseTransport, timeout: float) -> None:
        url = check_endpoint(text)
        self.name = url.netloc.decode()  # without the path or password, where providers put access keys
        self._root = f"{url.scheme}://{self.name}{url.raw_path.partition(b'?')[0].decode().rstrip('/')}"
        self._query = url.query.decode()
        self._transport = transport
        self._timeout = timeout
        token = b64encode(f"{url.username}:{url.password}".encode()).decode() if url.userinfo else ""
        self._headers = HEADERS | ({"Authorization": f"Basic {token}"} if token else {})
        secrets = token, url.password or url.username, url.path.strip("/"), self._query
        self._secrets = sorted(filter(None, secrets), key=len, reverse=True)

    async def ask(self, asked: RestRequest) -> RestAnswer:
        limit = MAX_BLOCK_BYTES if asked.path.startswith(BLOCKS) else MAX_ANSWER_BYTES
        query = "&".join(filter(None, (self._query, urlencode(asked.params or {}, quote_via=percent_encode))))
        headers = self._headers | ({HEIGHT_HEADER: str(asked.height)} if asked.height else {})
        try:
            url = _parsed(f"{self._root}{asked.path}?{query}".removesuffix("?"))
            request = httpx.Request("POST" if asked.post else "GET", url, json=asked.post, headers=headers)
            async with (
                asyncio.timeout(self._timeout),
                aclosing(await self._transport.handle_async_request(request)) as response,
            ):
                body = await read_body(response, limit)
        except Exception as error:  # the layers below have many types, and none may end the failover
            raise Unavailable(describe(error, self._hide)) from None
        stated = response.headers.get(HEIGHT_HEADER) or response.headers.get(
            f"grpc-metadata-{HEIGHT_HEADER}", ""
        )
        height = int(stated) or None if stated.isdecimal() and len(stated) < 20 else None
        if response.status_code == httpx.codes.OK:
            return RestAnswer(0, "", body, height)
        if response.status_code in (httpx.codes.UNAUTHORIZED, httpx.codes.FORBIDDEN):
            raise Unavailable(f"HTTP status {response.status_code}: check its password or access key")
        try:
            status = parse(body, _Status)
        except Malformed:
            # A proxy's own 404 must not be read as a row that the chain lacks.
            raise Unavailable(f"HTTP status {response.status_code}") from None
        # A gateway that queries through ABCI keeps the real code only in the text.
        code = FAILED_PRECONDITION if "code = FailedPrecondition" in status.message else status.code
        return RestAnswer(code or UNKNOWN, quote(self._hide(status.message)), b"", height)

    def _hide(self, text: str) -> str:
        """Servers and libraries like to repeat the request in their errors."""
        for secret in self._secrets:
            text = re.sub(rf"(?<![a-zA-Z0-9]){re.escape(secret)}(?![a-zA-Z0-9])", "***", text)
        return text
