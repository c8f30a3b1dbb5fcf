"""The Cosmos SDK's own routes: blocks, accounts, balances and transactions."""

import secrets
from datetime import UTC, datetime

from verifier.devnet.chain.machine import Chain
from verifier.devnet.chain.params import DENOM
from verifier.devnet.chain.rules import demand, found
from verifier.devnet.chain.spelling import InvalidArgument, Json, base64, wide
from verifier.devnet.chain.transactions import INDEXED_BLOCKS, Failed, Response, Transactions
from verifier.network.chain.transactions import PUBLIC_KEY_TYPE
from verifier.protocol.framing import digest, u64


class Blocks:
    """When the first and the recent blocks were made. A new devnet has new block hashes, as after a reset."""

    def __init__(self) -> None:
        self._genesis = secrets.token_bytes(32)
        self._times = {1: datetime.now(UTC)}

    def record(self, height: int) -> None:
        self._times[height] = datetime.now(UTC)
        if height - INDEXED_BLOCKS > 1:
            self._times.pop(height - INDEXED_BLOCKS, None)

    def block(self, chain: Chain, height: int | None = None) -> Json:
        height = chain.height if height is None else height
        demand(height in self._times, f"height {height} is not available", InvalidArgument)
        time = self._times[height].strftime("%Y-%m-%dT%H:%M:%S.%f000Z")  # nanoseconds, as CometBFT writes
        block = {"header": {"chain_id": chain.params.chain_id, **wide(height=height), "time": time}}
        return {
            "block_id": {"hash": base64(digest(self._genesis + u64(height)))},
            "block": block,
            "sdk_block": block,
        }


def syncing(_: Chain) -> Json:
    return {"syncing": False}


def account(chain: Chain, operator: str) -> Json:
    row = found(chain.hub.accounts.get(operator), f"account {operator}")
    state = {
        "@type": "/cosmos.auth.v1beta1.BaseAccount",
        "address": operator,
        "pub_key": {"@type": PUBLIC_KEY_TYPE, "key": base64(row.public_key)} if row.public_key else None,
    }
    return {"account": state | wide(account_number=row.number, sequence=row.sequence)}


def balance(chain: Chain, operator: str, denom: str) -> Json:
    row = chain.hub.accounts.get(operator)
    return {"balance": {"denom": denom, "amount": str(row.balance if row and denom == DENOM else 0)}}


def balances(chain: Chain, operator: str) -> Json:
    coin = balance(chain, operator, DENOM)["balance"]
    coins = [] if coin["amount"] == "0" else [coin]
    return {"balances": coins, "pagination": {"next_key": None, "total": str(len(coins))}}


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


def simulate(transactions: Transactions, data: bytes) -> Json:
    gas = wide(gas_wanted=2**64 - 1, gas_used=transactions.simulate(data))
    return {"gas_info": gas, "result": {"data": "", "log": "", "events": [], "msg_responses": []}}


def broadcast(transactions: Transactions, data: bytes) -> Json:
    """A refusal is a successful answer with a code in it."""
    try:
        transactions.broadcast(data)
    except Failed as failure:
        return _response(digest(data), Response(failure=failure))
    return _response(digest(data), Response())


def transaction(transactions: Transactions, key: bytes) -> Json:
    return _response(key, found(transactions.included.get(key), f"tx {key.hex().upper()}"))
