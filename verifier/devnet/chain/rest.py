"""The REST gateway: routes, and errors with gRPC codes."""

import json
from base64 import b64decode
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from verifier.devnet.chain import cosmos_views, hub_views, round_views, task_views
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.rules import Missing, Refused, TooEarly, demand
from verifier.devnet.chain.spelling import InvalidArgument, Json, read_address, read_hash, read_number
from verifier.devnet.chain.transactions import Transactions
from verifier.devnet.faults import ChainFaults

MAX_BODY_BYTES = 1 << 20
_TASK, _HUB = "/TrueOpen/task/v1", "/TrueOpen/hub/v1"
_ONE = _TASK + "/task/{task_id}"
_NODE = "/cosmos/base/tendermint/v1beta1"
View = Callable[..., Json]

_VIEWS: dict[str, View] = {
    _ONE: task_views.task,
    _ONE + "/commit/{verify_round}/{operator}": round_views.commit,
    _ONE + "/result_receipt/{verify_round}/{operator}": round_views.result_receipt,
    _ONE + "/stage": task_views.stage,
    _ONE + "/infer_receipt": task_views.infer_receipt,
    _ONE + "/builders": task_views.builders,
    _ONE + "/assignment": task_views.assignment,
    _ONE + "/cleanup": task_views.cleanup,
    _ONE + "/verifier_window/{verify_round}": round_views.verifier_window,
    _ONE + "/verifier_assignment/{verify_round}": round_views.verifier_assignment,
    _ONE + "/verification_round/{verify_round}": round_views.verification_round,
    _ONE + "/data_unavailable_reports/{verify_round}": round_views.reports,
    _TASK + "/params": task_views.params,
    _HUB + "/params": hub_views.params,
    _HUB + "/current_service_key/{participant_type}/{operator}": hub_views.current_service_key,
    _HUB + "/service_descriptor/{participant_type}/{operator}": hub_views.service_descriptor,
    _HUB + "/builder_set/by_height/{height}": hub_views.builder_set,
    _HUB + "/builder_set/by_id/{set_id}": hub_views.builder_set,
    _HUB + "/profile/{model_id}/{version}": hub_views.profile,
    _HUB + "/model/{model_id}": hub_views.model,
    _HUB + "/model_support/{operator}/{model_id}": hub_views.model_support,
    _HUB + "/model_capability/{operator}/{model_id}": hub_views.model_capability,
    _HUB + "/service_bond/{operator}": hub_views.service_bond,
    _HUB + "/cortex_node/{operator}": hub_views.cortex_node,
    _HUB + "/daily_support/{operator}/{epoch}": hub_views.daily_support,
    _HUB + "/candidate_pool/current": hub_views.candidate_pool,
    _HUB + "/candidate_pool/snapshot/{snapshot_id}/members": hub_views.pool_members,
    _NODE + "/syncing": cosmos_views.syncing,
    "/cosmos/auth/v1beta1/accounts/{operator}": cosmos_views.account,
    "/cosmos/bank/v1beta1/balances/{operator}": cosmos_views.balances,
    "/cosmos/bank/v1beta1/balances/{operator}/by_denom": cosmos_views.balance,
}
_READERS: dict[str, Callable[[str], object]] = {
    **dict.fromkeys(("task_id", "model_id", "snapshot_id"), read_hash),
    **dict.fromkeys(("verify_round", "version", "epoch", "height"), read_number),
    "operator": read_address,
    "tx_hash": lambda text: read_hash(text.lower()),
}
# HTTP status and gRPC code. Anything else, such as a failed simulation, is UNKNOWN.
_ERRORS: dict[type[Refused], tuple[int, int]] = {
    Missing: (404, 5),
    TooEarly: (400, 9),
    InvalidArgument: (400, 3),
}


def _bytes(text: object) -> bytes:
    try:
        return b64decode(str(text), altchars=b"-_", validate=True)
    except ValueError:
        raise InvalidArgument("illegal base64 data") from None


def _arguments(request: Request, view: View) -> Json:
    """The view's parameters say whether it takes a page or a denomination from the query string."""
    arguments = {name: _READERS.get(name, str)(text) for name, text in request.path_params.items()}
    if "page_token" in view.__annotations__:
        arguments["page_token"] = _bytes(request.query_params.get("page.page_token", ""))
        arguments["limit"] = read_number(request.query_params.get("page.limit", "0"))
    if "denom" in view.__annotations__:
        arguments["denom"] = request.query_params.get("denom", "")
    return arguments


async def _transaction_bytes(request: Request) -> bytes:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            demand(len(body) <= MAX_BODY_BYTES, "the request is too large", InvalidArgument)
        fields = json.loads(body)
        is_simulation, encoded = request.url.path.endswith("/simulate"), fields["tx_bytes"]
    except (ValueError, KeyError, TypeError, RecursionError, ClientDisconnect):
        raise InvalidArgument("expected a JSON object with tx_bytes") from None
    demand(is_simulation or fields.get("mode") == "BROADCAST_MODE_SYNC", "unsupported mode", InvalidArgument)
    return _bytes(encoded)


def gateway(
    chain: Chain, blocks: cosmos_views.Blocks, transactions: Transactions, faults: ChainFaults
) -> Starlette:
    def reply(body: Json, status: int = 200) -> Response:
        content = json.dumps(body, default=bytes.hex, separators=(",", ":"))
        return Response(content, status, {"x-cosmos-block-height": str(chain.height)}, "application/json")

    def route(path: str, answer: Callable[[Request], Awaitable[Json]], method: str = "GET") -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                return reply(await answer(request))
            except Refused as refusal:
                status, code = _ERRORS.get(type(refusal), (500, 2))
                return reply({"code": code, "message": str(refusal), "details": []}, status)

        return Route(path, endpoint, methods=[method])

    async def query(view: View, request: Request) -> Json:
        return view(chain, **_arguments(request, view))

    async def post(view: View, request: Request) -> Json:
        return view(transactions, await _transaction_bytes(request))

    async def unknown_route(_: Request, __: Exception) -> Response:
        return reply({"code": 12, "message": "Not Implemented", "details": []}, 501)

    def active_tasks(_: Chain, operator: str, page_token: bytes, limit: int) -> Json:
        node = chain.hub.nodes.get(operator)
        breaks = faults.round_2_breaks_active_tasks and node and 2 in node.open_duties.values()
        demand(not breaks, "active task index does not match the verifier assignment")
        return task_views.active_tasks(chain, operator, page_token, limit)

    def transaction(_: Chain, tx_hash: bytes) -> Json:
        return cosmos_views.transaction(transactions, tx_hash)

    views: dict[str, View] = {  # the most polled come first
        _NODE + "/blocks/latest": blocks.block,
        _TASK + "/role/{operator}/DUTY_VERIFIER/active_tasks": active_tasks,
        **_VIEWS,
        _NODE + "/blocks/{height}": blocks.block,
        "/cosmos/tx/v1beta1/txs/{tx_hash}": transaction,
    }
    routes = [route(path, partial(query, view)) for path, view in views.items()]
    routes.append(route("/cosmos/tx/v1beta1/simulate", partial(post, cosmos_views.simulate), "POST"))
    routes.append(route("/cosmos/tx/v1beta1/txs", partial(post, cosmos_views.broadcast), "POST"))
    return Starlette(routes=routes, exception_handlers={404: unknown_route})
