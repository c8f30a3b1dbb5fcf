"""A Builder's HTTP face. The connectrpc library does all of the Connect framing."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from itertools import repeat
from pathlib import Path
from typing import Any

from connectrpc.compat import google_protobuf_codecs
from connectrpc.method import IdempotencyLevel, MethodInfo, StreamType
from connectrpc.server import ConnectASGIApplication, Endpoint
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from verifier.devnet.builder.access import data_error
from verifier.devnet.builder.http2 import serve_http2
from verifier.devnet.builder.ingress import MAX_CHUNK_BYTES, Builder
from verifier.devnet.serving import self_signed, serve
from verifier.network.builders.objects import SERVICE
from verifier.network.errors import Malformed
from verifier.network.proto import dispatch_pb2, nexus_pb2

_HELD_PIECES = 16
_STREAM = "DispatchStream"


class _Ingress(ConnectASGIApplication[Builder]):
    @property
    def path(self) -> str:
        return SERVICE


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (Malformed, ValueError) as error:
        raise data_error("MALFORMED", str(error)) from None


def _method(name: str, stream_type: StreamType) -> MethodInfo[Any, Any]:
    messages = dispatch_pb2 if name == _STREAM else nexus_pb2
    return MethodInfo(
        name=name,
        service_name=SERVICE[1:],
        input=getattr(messages, f"{name}Request"),
        output=getattr(messages, f"{name}Response"),
        idempotency_level=IdempotencyLevel.UNKNOWN,
        stream_type=stream_type,
    )


def _endpoints(builder: Builder) -> dict[str, Any]:
    def answering(handler: Callable[[Any], Awaitable[Any]]) -> Callable[[Any, Any], Awaitable[Any]]:
        async def answer(request: Any, _: Any) -> Any:
            with _reading():
                return await handler(request)

        return answer

    async def fetch(request: Any, _: Any) -> AsyncIterator[Any]:
        with _reading():
            async for frame in builder.fetch(request):
                yield frame

    unary: dict[str, Callable[[Any], Awaitable[Any]]] = {
        "GetTaskDataMetadata": builder.metadata,
        "FinalizeVerifierEvidence": builder.finalize,
        "SubmitVerifyCommit": builder.submit_commit,
        "SubmitVerifyResult": builder.submit_result,
        "SubmitModelSupportConfirmation": builder.confirm_support,
    }
    endpoints: list[Endpoint[Any, Any]] = [
        *(
            Endpoint.unary(_method(name, StreamType.UNARY), answering(handler))
            for name, handler in unary.items()
        ),
        Endpoint.server_stream(_method("FetchTaskData", StreamType.SERVER_STREAM), fetch),
        Endpoint.client_stream(
            _method("UploadTaskResultObject", StreamType.CLIENT_STREAM), answering(builder.upload)
        ),
        Endpoint.bidi_stream(
            _method(_STREAM, StreamType.BIDI_STREAM), lambda requests, _: builder.streams.serve(requests)
        ),
    ]
    return {f"{SERVICE}/{endpoint.method.name}": endpoint for endpoint in endpoints}


async def _zeros() -> AsyncIterator[bytes]:
    for chunk in repeat(bytes(MAX_CHUNK_BYTES)):
        yield chunk
        await asyncio.sleep(0)


async def _delayed(receive: Receive, seconds: float) -> Receive:
    """The request is read first, so that it is handled even if its sender has given up by then."""
    held = [await receive()]
    while held[-1].get("more_body") and len(held) < _HELD_PIECES:
        held.append(await receive())
    await asyncio.sleep(seconds)

    async def replay() -> Message:
        return held.pop(0) if held else await receive()

    return replay


def builder_app(builder: Builder) -> ASGIApp:
    ingress: Any = _Ingress(
        service=builder,
        endpoints=_endpoints,
        codecs=google_protobuf_codecs(),
        compressions=(),
        read_max_bytes=MAX_CHUNK_BYTES + (64 << 10),
    )
    pages: dict[str, Response] = {"/healthz": JSONResponse({"status": "ok"})}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] == f"{SERVICE}/{_STREAM}":
            await (ingress if scope["http_version"] == "2" else Response(status_code=505))(
                scope, receive, send
            )
            return
        if builder.faults.delay_seconds:
            receive = await _delayed(receive, builder.faults.delay_seconds)
        if builder.faults.endless_metadata and scope["path"] == f"{SERVICE}/GetTaskDataMetadata":
            await StreamingResponse(_zeros(), media_type="application/proto")(scope, receive, send)
        else:
            await pages.get(scope["path"], ingress)(scope, receive, send)

    return app


@asynccontextmanager
async def serve_builder(builder: Builder, key_file: Path) -> AsyncIterator[bytes]:
    """Serve both versions of HTTP on one TLS port, which `builder.url` then names. Yields the pin."""
    app, tls = builder_app(builder), self_signed(key_file)
    async with (
        serve_http2(app, lambda: builder.faults) as http2,
        serve(app, lambda: builder.faults.down, tls.context, http2=http2) as builder.url,
    ):
        yield tls.pin
