"""The Cosmos SDK's own routes: blocks, accounts, balances and transactions."""

import re

from verifier.devnet.chain.endpoints import Endpoint
from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.params import DENOM
from verifier.devnet.chain.rules import demand, found
from verifier.devnet.chain.spelling import DEFAULT_PAGE_LIMIT, InvalidArgument, Json, base64, wide
from verifier.devnet.chain.transactions import Failed, Response
from verifier.network.chain.transactions import PUBLIC_KEY_TYPE
from verifier.protocol.framing import digest

_RECEIPT = "/task.v1.MsgSubmitInferReceipt"


def block(chain: Chain, endpoint: Endpoint, height: int | None = None) -> Json:
    history, true_height = endpoint.history, chain.height if height is None else height
    demand(
        true_height <= chain.height, "requested block height is bigger then the chain length", InvalidArgument
    )
    demand(true_height in history.times, f"height {true_height} is not available", InvalidArgument)
    claimed = max(1, chain.height + endpoint.height_offset) if height is None else height
    time = history.times[true_height].strftime("%Y-%m-%dT%H:%M:%S.%f000Z")  # nanoseconds, as CometBFT writes
    body = {"header": {"chain_id": chain.params.chain_id, **wide(height=claimed), "time": time}}
    return {"block_id": {"hash": base64(history.block_hash(claimed))}, "block": body, "sdk_block": body}


def config(endpoint: Endpoint) -> Json:
    return {"minimum_gas_price": f"{endpoint.minimum_gas_price:.18f}{DENOM}"}


def account(chain: Chain, operator: str) -> Json:
    row = found(chain.hub.accounts.get(operator), f"account {operator}")
    state = {
        "@type": "/cosmos.auth.v1beta1.BaseAccount",
        "address": operator,
        "pub_key": {"@type": PUBLIC_KEY_TYPE, "key": base64(row.public_key)} if row.public_key else None,
    }
    return {"account": state | wide(account_number=row.number, sequence=row.sequence)}


def balance(chain: Chain, operator: str, denom: str = "") -> Json:
    row = chain.hub.accounts.get(operator)
    return {"balance": {"denom": denom, "amount": str(row.balance if row and denom == DENOM else 0)}}


def _response(key: bytes, response: Response) -> Json:
    failure = response.failure
    state = {
        "txhash": key.hex().upper(),
        "codespace": failure.codespace if failure else "",
        "code": failure.code if failure else 0,
        "raw_log": str(failure or ""),
        "logs": [],
        "events": [],
        **wide(height=response.height, gas_wanted=response.gas_wanted, gas_used=response.gas_used),
    }
    return {"tx_response": state}


def simulate(endpoint: Endpoint, tx_bytes: bytes) -> Json:
    gas = wide(gas_wanted=2**64 - 1, gas_used=endpoint.transactions.simulate(tx_bytes))
    return {"gas_info": gas, "result": {"data": "", "log": "", "events": [], "msg_responses": []}}


def broadcast(endpoint: Endpoint, tx_bytes: bytes, mode: str = "") -> Json:
    """A refusal is a successful answer with a code in it."""
    demand(mode == "BROADCAST_MODE_SYNC", "unsupported mode", InvalidArgument)
    try:
        endpoint.transactions.broadcast(tx_bytes, endpoint.minimum_gas_price)
    except Failed as failure:
        return _response(digest(tx_bytes), Response(failure=failure))
    return _response(digest(tx_bytes), Response())


def transaction(chain: Chain, endpoint: Endpoint, tx_hash: bytes) -> Json:
    response = endpoint.transactions.included.get(tx_hash)
    is_known = response and response.height <= chain.height
    return _response(tx_hash, found(response if is_known else None, f"tx {tx_hash.hex().upper()}"))


def _paid_by(endpoint: Endpoint, payer: str) -> list[Json]:
    fees = endpoint.transactions.fees.get(payer, [])
    coins = [[{"denom": DENOM, "amount": str(fee)}] if fee else [] for fee in fees]
    return [{"auth_info": {"fee": {"amount": one}}} for one in coins]


def _receipts(chain: Chain) -> list[Json]:
    """The SDK spells a message's bytes in base64."""
    tasks = [task for task_id in chain.tasks if (task := chain.find(task_id))]
    ids = [task.facts.task_id for task in tasks if task.rounds[1].clock.opened <= chain.height]
    messages = [{"@type": _RECEIPT, "receipt": {"task_id": base64(task_id)}} for task_id in ids]
    return [{"body": {"messages": [message]}} for message in messages]


def search(
    chain: Chain, endpoint: Endpoint, query: str, order_by: str = "", page: int = 1, limit: int = 0
) -> Json:
    """Two searches only: an account's fees, and the Workers' receipts."""
    payer = re.fullmatch(r"tx\.fee_payer='(\w+)'", query)
    demand(payer or query == f"message.action='{_RECEIPT}'", "no such index", InvalidArgument)
    rows = _paid_by(endpoint, payer[1]) if payer else _receipts(chain)
    size = min(limit or DEFAULT_PAGE_LIMIT, DEFAULT_PAGE_LIMIT)
    start = (max(page, 1) - 1) * size
    demand(start < max(len(rows), 1), "page is out of range")
    ordered = rows[::-1] if order_by == "ORDER_BY_DESC" else rows
    return {"txs": ordered[start : start + size], **wide(total=len(rows))}
