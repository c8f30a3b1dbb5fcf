"""An OpenAI-compatible endpoint. The key goes to it and nowhere else, and never comes back out."""

import ipaddress
import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from pydantic_core import from_json
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential_jitter,
)

from verifier.errors import BadInput, Unavailable

MAX_RESPONSE_BYTES = 16 << 20
ATTEMPTS, LONGEST_WAIT = 6, 300.0  # seconds; a server that asks for more has shut us out
MIN_SECRET_LENGTH = 8  # a shorter key, such as vLLM's customary EMPTY, is a word that an answer may hold
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}


class Refusal(BadInput):
    """The server will not take this request as it is."""


class _Busy(Unavailable):
    def __init__(self, message: str, seconds: float | None = None) -> None:
        super().__init__(message)
        self.seconds = seconds


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def base_url(text: str) -> httpx.URL:
    """The API's root, from that, from the bare host, or from the address of its completions."""
    try:
        url = httpx.URL(text.strip())
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise BadInput("the URL must begin with http:// or https://, as in https://api.example.com/v1")
    if url.userinfo:
        raise BadInput("the URL holds a password; put the key in the environment instead")
    path = re.sub(r"(/chat)?/completions$", "", url.path.rstrip("/"))
    return url.copy_with(path=path if url.path.strip("/") else "/v1")


def _seconds(header: str) -> float | None:
    """A number of seconds, a date, or a duration such as 1m30s."""
    if re.fullmatch(r"\d{1,9}(\.\d+)?", header):
        return float(header)
    if re.fullmatch(r"(\d{1,9}(\.\d+)?(ms|s|m|h))+", header):
        return sum(float(number) * _UNITS[unit] for number, unit in re.findall(r"([\d.]+)([a-z]+)", header))
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None


def _asked_wait(headers: httpx.Headers) -> float | None:
    spent = (x for x in ("requests", "tokens") if headers.get(f"x-ratelimit-remaining-{x}") == "0")
    names = "retry-after", *(f"x-ratelimit-reset-{x}" for x in spent)
    return max((x for name in names if (x := _seconds(headers.get(name, ""))) is not None), default=None)


class Endpoint:
    def __init__(
        self,
        url: str,
        key: str | None = None,
        *,
        timeout: float = 120.0,
        requests_a_minute: float | None = None,
        on_wait: Callable[[str], None] = lambda message: None,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._url, self._key = base_url(url), (key or "").strip()
        is_local = _is_loopback(self._url.host)
        if self._key and self._url.scheme == "http" and not is_local:
            raise BadInput("the key would cross the network in the clear; use an https:// URL")
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput("the key holds characters that no HTTP header can")
        self._client = httpx.Client(
            headers={"Accept-Encoding": "identity"}
            | ({"Authorization": f"Bearer {self._key}"} if self._key else {}),
            timeout=timeout,
            trust_env=not is_local,
        )
        self._timeout, self._interval = timeout, 60 / requests_a_minute if requests_a_minute else 0.0
        self._on_wait, self._sleep, self._not_before = on_wait, sleep, 0.0

    @property
    def host(self) -> str:
        """Without the path and the query, either of which may hold a secret."""
        return self._url.netloc.decode()

    def close(self) -> None:
        self._client.close()

    def models(self) -> list[str]:
        listed = self._call("GET", "/models").get("data")
        items = listed if isinstance(listed, list) else []
        return [item["id"] for item in items if isinstance(item, dict) and isinstance(item.get("id"), str)]

    def complete(self, request: dict[str, Any]) -> dict[str, Any]:
        return self._call("POST", "/chat/completions" if "messages" in request else "/completions", request)

    def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        backoff = wait_exponential_jitter(max=30)

        def wait(state: RetryCallState) -> float:
            error = state.outcome and state.outcome.exception()
            assert isinstance(error, _Busy)
            seconds = backoff(state) if error.seconds is None else error.seconds
            if state.attempt_number < ATTEMPTS:
                self._on_wait(f"{error}; trying again in {seconds:.0f} s")
            return seconds

        retry, stop = retry_if_exception_type(_Busy), stop_after_attempt(ATTEMPTS)
        return Retrying(self._sleep, stop, wait, retry, reraise=True)(self._once, method, path, body)

    def _once(self, method: str, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        if (pause := self._not_before - time.monotonic()) > 0:
            self._sleep(pause)
        self._not_before = time.monotonic() + self._interval
        url = self._url.copy_with(path=self._url.path.rstrip("/") + path)
        try:
            with self._client.stream(method, url, json=body) as response:
                data = self._read(response)
        except httpx.HTTPError as error:
            # Not tried again: the server may have generated, and billed, an answer that never came.
            cause = "it timed out" if isinstance(error, httpx.TimeoutException) else self._hidden(str(error))
            raise Unavailable(f"no answer from {self.host}: {cause}") from None
        status, wait = response.status_code, _asked_wait(response.headers)
        try:
            content = from_json(self._hidden(data.decode(errors="replace")))
        except ValueError:
            content = None
        if response.is_success and isinstance(content, dict) and not content.get("error"):
            self._not_before = max(self._not_before, time.monotonic() + min(wait or 0, LONGEST_WAIT))
            return content
        message = f"{self.host} answered {path} with {status}{_complaint(content)}"
        if status in (408, 429, 502, 503, 504, 529):
            if wait and wait > LONGEST_WAIT:
                raise Unavailable(f"{message}, and asks us to wait {wait:,.0f} s")
            raise _Busy(message, wait)
        if status in (401, 403):
            sent = "It does not accept the key" if self._key else "No key was sent"
            raise BadInput(
                f"{message}. {sent}: set VERIFIER_API_KEY, or name another variable with --key-env"
            )
        if response.is_redirect:
            raise BadInput(f"{message}. A redirect is not followed, so give the final URL")
        if content is None and response.is_success:
            raise BadInput(f"{message}, but not in JSON. Is the URL that of an OpenAI-compatible API?")
        raise (Refusal if status in (200, 400, 422, 500, 501) else BadInput)(message)

    def _read(self, response: httpx.Response) -> bytes:
        data, deadline = bytearray(), time.monotonic() + self._timeout
        for piece in response.iter_bytes():
            data += piece
            if len(data) > MAX_RESPONSE_BYTES:
                raise Unavailable(f"{self.host} sent a response of more than {MAX_RESPONSE_BYTES >> 20} MiB")
            if time.monotonic() > deadline:
                raise httpx.ReadTimeout("")
        return bytes(data)

    def _hidden(self, text: str) -> str:
        """Some servers quote the key back."""
        if len(self._key) < MIN_SECRET_LENGTH:
            return text
        return text.replace(self._key, "[key]").replace(self._key.replace("/", "\\/"), "[key]")


def _complaint(content: Any) -> str:
    for key in ("error", "message", "detail", "message"):
        content = content.get(key, content) if isinstance(content, dict) else content
    return f": {str(content)[:400].rstrip('.')}" if content else ""
