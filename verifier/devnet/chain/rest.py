"""The REST gateway: the routes that a node reads, and errors with their gRPC codes."""

import asyncio
import json
from collections.abc import Callable
from inspect import Parameter, signature

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from verifier.devnet.chain import cosmos_views, hub_views, params_views, round_views, spelling, task_views
from verifier.devnet.chain.endpoints import USER, Endpoint
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.rules import Missing, Refused, TooEarly, Unimplemented, demand
from verifier.devnet.chain.spelling import InvalidArgument, Json

MAX_BODY_BYTES = 1 << 20
_TASK, _HUB, _TX = "/TrueOpen/task/v1", "/TrueOpen/hub/v1", "/cosmos/tx/v1beta1"
_ONE, _BLOCKS = _TASK + "/task/{task_id}", "/cosmos/base/tendermint/v1beta1/blocks"
_HEIGHT = "x-cosmos-block-height"  # of the state that an answer shows, or that a request asks for
View = Callable[..., Json]

# A view names what it takes: `chain`, `endpoint`, or a field of the path, the query string or the body.
_QUERIES: dict[str, View] = {  # the most polled come first
    _BLOCKS + "/latest": cosmos_views.block,
    _ONE: task_views.task,
    _TASK + "/role/{operator}/{duty}/active_tasks": task_views.active_tasks,
    _ONE + "/commit/{verify_round}/{operator}": round_views.commit,
    _ONE + "/result_receipt/{verify_round}/{operator}": round_views.result_receipt,
    _ONE + "/data_unavailable_reports/{verify_round}": round_views.reports,
    _ONE + "/verifier_window/{verify_round}": round_views.verifier_window,
    _ONE + "/verification_round/{verify_round}": round_views.verification_round,
    _ONE + "/verifier_value_evidence/{verify_round}/{operator}": round_views.value_evidence,
    _ONE + "/infer_receipt": task_views.infer_receipt,
    _ONE + "/builders": task_views.builders,
    _ONE + "/budget": task_views.budget,
    _ONE + "/settlement": task_views.settlement,
    _ONE + "/params": params_views.frozen,
    _TASK + "/params": params_views.task_module,
    _HUB + "/params": params_views.hub_module,
    _HUB + "/current_service_key/{participant_type}/{operator}": hub_views.current_service_key,
    _HUB + "/service_descriptor/{participant_type}/{operator}": hub_views.service_descriptor,
    _HUB + "/builder_set/by_height/{height}": hub_views.builder_set,
    _HUB + "/profile/{model_id}/{version}": hub_views.profile,
    _HUB + "/model/{model_id}": hub_views.model,
    _HUB + "/models": hub_views.models,
    _HUB + "/model_support/{operator}/{model_id}": hub_views.model_support,
    _HUB + "/model_capability/{operator}/{model_id}": hub_views.model_capability,
    _HUB + "/service_bond/{operator}": hub_views.service_bond,
    _HUB + "/service_unbondings/{operator}": hub_views.unbondings,
    _HUB + "/earnings/{operator}": hub_views.earnings,
    _HUB + "/cortex_node/{operator}": hub_views.cortex_node,
    _HUB + "/daily_support/{operator}/{epoch}": hub_views.daily_support,
    _HUB + "/candidate_pool/current": hub_views.candidate_pool,
    _HUB + "/candidate_pool/snapshot/{snapshot_id}/members": hub_views.pool_members,
    _BLOCKS + "/{height}": cosmos_views.block,
    "/cosmos/base/node/v1beta1/config": cosmos_views.config,
    "/cosmos/auth/v1beta1/accounts/{operator}": cosmos_views.account,
    "/cosmos/bank/v1beta1/balances/{operator}/by_denom": cosmos_views.balance,
    _TX + "/txs/{tx_hash}": cosmos_views.transaction,
    _TX + "/txs": cosmos_views.search,
}
_POSTS: dict[str, View] = {_TX + "/simulate": cosmos_views.simulate, _TX + "/txs": cosmos_views.broadcast}
_READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("task_id", "model_id", "snapshot_id"), spelling.read_hash),
    **dict.fromkeys(("verify_round", "version", "epoch", "height"), spelling.read_number),
    **dict.fromkeys(("status", "page", "limit"), spelling.read_number),
    **dict.fromkeys(("page_token", "tx_bytes"), spelling.read_bytes),
    "operator": spelling.read_address,
    "tx_hash": spelling.read_transaction_hash,
}
# HTTP status and gRPC code. Anything else, such as a failed simulation, is UNKNOWN.
_ERRORS: dict[type[Refused], tuple[int, int]] = {
    InvalidArgument: (400, 3),
    Missing: (404, 5),
    TooEarly: (400, 9),
    Unimplemented: (501, 12),
}


async def read_body(request: Request) -> Json:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            demand(len(body) <= MAX_BODY_BYTES, "the request is too large", InvalidArgument)
        fields = json.loads(body)
    except (ValueError, RecursionError, ClientDisconnect):
        fields = None
    if not isinstance(fields, dict):
        raise InvalidArgument("expected a JSON object")
    return fields


def reply(body: Json, status: int = 200, height: int | None = None) -> Response:
    content = json.dumps(body, default=spelling.prefixed, separators=(",", ":"))
    headers = {} if height is None else {_HEIGHT: str(height)}
    return Response(content, status, headers, "application/json")


def refuse(refusal: Refused, height: int | None = None) -> Response:
    status, code = _ERRORS.get(type(refusal), (500, 2))
    return reply({"code": code, "message": str(refusal), "details": []}, status, height)


def _is_let_in(endpoint: Endpoint, request: Request) -> bool:
    expected = f"Basic {spelling.base64(f'{USER}:{endpoint.password}'.encode())}"
    return endpoint.password is None or request.headers.get("authorization") == expected


def _state_at(endpoint: Endpoint, latest: Chain, height: int) -> Chain:
    history = endpoint.history
    past = history.behind(history.behind(0).height - height)
    demand(
        past.height == height <= latest.height, f"failed to load state at height {height}", InvalidArgument
    )
    return past


def _route(endpoint: Endpoint, path: str, view: View, method: str) -> Route:
    parameters = signature(view).parameters
    required = {name for name, item in parameters.items() if item.default is Parameter.empty}

    async def answer(request: Request) -> Response:
        endpoint.requests[path] += 1
        if endpoint.delay_seconds:
            await asyncio.sleep(endpoint.delay_seconds)
        if not _is_let_in(endpoint, request):
            return Response("Unauthorized", 401, {"www-authenticate": "Basic"})
        if path.startswith(_ONE) and endpoint.forgets():
            return refuse(Missing("task not found"))
        chain = endpoint.history.behind(endpoint.lag_blocks)
        claimed = max(1, chain.height + endpoint.height_offset)
        try:
            if asked := spelling.read_number(request.headers.get(_HEIGHT, "0")):
                chain, claimed = _state_at(endpoint, chain, asked), asked
            sent = await read_body(request) if method == "POST" else request.query_params
            texts = {name.removeprefix("page."): text for name, text in sent.items()} | request.path_params
            given = {name: _READERS.get(name, str)(str(texts[name])) for name in parameters if name in texts}
            given |= {"chain": chain, "endpoint": endpoint}
            demand(required <= given.keys(), f"missing {', '.join(required - given.keys())}", InvalidArgument)
            return reply(view(**{name: given[name] for name in parameters if name in given}), 200, claimed)
        except Refused as refusal:
            return refuse(refusal, claimed)

    return Route(path, answer, methods=[method])


def gateway(endpoint: Endpoint) -> Starlette:
    async def unknown_route(_: Request, __: Exception) -> Response:
        return refuse(Unimplemented("Not Implemented"))

    routes = [_route(endpoint, path, view, "GET") for path, view in _QUERIES.items()]
    routes += [_route(endpoint, path, view, "POST") for path, view in _POSTS.items()]
    return Starlette(routes=routes, exception_handlers={404: unknown_route})
