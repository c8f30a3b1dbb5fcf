"""`verifier operator`: the transactions that the operator key signs, away from the node."""

import math
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.cli.common import Json, note
from verifier.cli.facts import present
from verifier.cli.passwords import PasswordFile, unlock
from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.network.chain.client import Chain
    from verifier.network.chain.operator import Plan
    from verifier.protocol.signatures import SigningKey

app = typer.Typer(help="Register, bond and declare models, with the operator key.", no_args_is_help=True)

Key = Annotated[Path, typer.Option("--key", metavar="FILE", help="The operator's keystore file.")]
Endpoints = Annotated[
    list[str], typer.Option("--chain", metavar="URL", help="The chain's REST endpoint. Repeat for fallbacks.")
]
ChainId = Annotated[str | None, typer.Option(help="Refuse an endpoint that serves another chain.")]
Amount = Annotated[int, typer.Option(min=1, max=2**64 - 1, help="In uusdc: 1000000 is one USDC.")]
GasPrice = Annotated[
    float | None, typer.Option(min=0, help="uusdc for each gas. By default the chain's least.")
]
Yes = Annotated[bool, typer.Option("--yes", help="Send without asking.")]
LIFETIME_BLOCKS = 50


def _confirm(question: str) -> None:
    typer.echo(f"{question} [y/N] ", err=True, nl=False)
    if sys.stdin.buffer.readline(64).strip().lower() not in (b"y", b"yes"):
        raise BadInput("not confirmed, so nothing was sent; answer y, or pass --yes")


def _transact(
    planner: Callable[["Chain"], Awaitable["Plan"]],
    key: "SigningKey",
    endpoints: list[str],
    chain_id: str | None,
    gas_price: float | None,
    yes: bool,
) -> dict[str, object]:
    import asyncio

    from verifier.network.chain.client import Chain
    from verifier.network.chain.sender import Sender

    if gas_price is not None and not math.isfinite(gas_price):
        raise BadInput("--gas-price must be a number")

    with asyncio.Runner() as runner:
        chain = Chain(endpoints, chain_id)
        sender = Sender(chain, key, gas_price=gas_price, lifetime_blocks=LIFETIME_BLOCKS)

        async def prepare() -> tuple["Plan", int, str, str]:
            plan = await planner(chain)
            denom = (await chain.hub_params()).business_denom
            return plan, await sender.estimate(plan.message), denom, await chain.chain_id()

        try:
            plan, fee, denom, chain_id = runner.run(prepare())
            note(f"{plan.summary}, as {key.address} on {chain_id}. The fee is about {fee:,} {denom}.")
            if not yes:
                _confirm("Send it?")
            sent = runner.run(sender.send(plan.message))
            note(f"Sent transaction {sent.hash.hex()}. Waiting for its block.")
            height = runner.run(sender.included(sent))
        finally:
            runner.run(chain.close())
    result = {"transaction": sent.hash.hex(), "height": height, "fee": sent.fee}
    return {"chain_id": chain_id, "operator_address": key.address, **plan.facts, **result}


@app.command()
def register(
    key_file: Key,
    proof_file: Annotated[Path, typer.Option("--proof", metavar="FILE", help="From `verifier keys prove`.")],
    amount: Amount,
    endpoints: Endpoints,
    gas_price: GasPrice = None,
    password_file: PasswordFile = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Register a service key and lock the bond."""
    from verifier.network.chain.operator import plan_registration
    from verifier.network.keystore import KeyProof
    from verifier.stored import read_document

    proof = read_document(KeyProof, proof_file)
    key = unlock(key_file, password_file)
    facts = _transact(
        lambda chain: plan_registration(chain, key.address, proof, amount),
        *(key, endpoints, proof.chain_id, gas_price, yes),
    )
    present(facts, as_json)


@app.command("top-up")
def top_up(
    key_file: Key,
    amount: Amount,
    endpoints: Endpoints,
    chain_id: ChainId = None,
    gas_price: GasPrice = None,
    password_file: PasswordFile = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Add to the bond."""
    from verifier.network.chain.operator import plan_top_up

    key = unlock(key_file, password_file)
    facts = _transact(
        lambda chain: plan_top_up(chain, key.address, amount), key, endpoints, chain_id, gas_price, yes
    )
    present(facts, as_json)


@app.command()
def declare(
    model: Annotated[str, typer.Argument(metavar="MODEL_ID", help="The model's id on this chain, in hex.")],
    key_file: Key,
    endpoints: Endpoints,
    chain_id: ChainId = None,
    gas_price: GasPrice = None,
    password_file: PasswordFile = None,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Declare that this operator verifies a model."""
    import re

    from verifier.network.chain.operator import plan_declaration

    if not (match := re.fullmatch(r"(?:0x)?([0-9a-f]{64})", model.lower())):
        raise BadInput("a model id is 64 hex digits")
    model_id, key = bytes.fromhex(match[1]), unlock(key_file, password_file)
    facts = _transact(
        lambda chain: plan_declaration(chain, key.address, model_id), key, endpoints, chain_id, gas_price, yes
    )
    present(facts, as_json)
