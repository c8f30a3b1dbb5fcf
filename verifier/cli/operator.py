"""`verifier operator`: the operator's money and keys. These commands can run far from the node."""

import re
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from verifier.cli.facts import read_address
from verifier.cli.operator_status import status
from verifier.cli.transact import ChainOptions, Planner, transaction, with_options
from verifier.errors import BadInput

app = typer.Typer(help="See and manage the bond, earnings and service key.", no_args_is_help=True)

_amount = partial(typer.Option, min=1, max=2**64 - 1, help="In uusdc: 1000000 is one USDC.")
Amount = Annotated[int, _amount()]
OptionalAmount = Annotated[int | None, _amount()]
Proof = Annotated[Path, typer.Option("--proof", metavar="FILE", help="From `verifier keys prove`.")]


class Reason(StrEnum):
    COMPROMISED = "compromised"
    OPERATOR_SHUTDOWN = "shutdown"


def _hash(text: str) -> bytes | None:
    match = re.fullmatch(r"(?:0x)?([0-9a-f]{64})", text.strip().lower())
    return bytes.fromhex(match[1]) if match else None


def _require_one(amount: int | None, everything: bool) -> None:
    if (amount is not None) == everything:
        raise BadInput("give either --amount or --all")


app.command("status")(with_options(ChainOptions, status))


@app.command()
@transaction
def register(proof_file: Proof, amount: Amount) -> Planner:
    """Register a service key and lock the bond."""
    from verifier.network.chain.operator.bond import plan_registration
    from verifier.network.keystore import KeyProof
    from verifier.stored import read_document

    proof = read_document(KeyProof, proof_file)
    return lambda position, _: plan_registration(position, proof, amount)


@app.command("top-up")
@transaction
def top_up(amount: Amount) -> Planner:
    """Add to the bond."""
    from verifier.network.chain.operator.bond import plan_top_up

    return lambda position, _: plan_top_up(position, amount)


@app.command()
@transaction
def declare(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Its id on this chain, or its repository.")],
    wait: Annotated[bool, typer.Option("--wait", help="Wait until the bond is in effect.")] = False,
) -> Planner:
    """Declare that this operator verifies a model."""
    from verifier.network.chain.operator.support import plan_declaration

    return lambda position, _: plan_declaration(position, _hash(model) or model, wait=wait)


@app.command()
@transaction
def send(
    recipient: Annotated[
        str, typer.Argument(metavar="ADDRESS", help="An address, or `service` for the node's account.")
    ],
    amount: OptionalAmount = None,
    everything: Annotated[bool, typer.Option("--all", help="Empty the account.")] = False,
) -> Planner:
    """Send coins, such as the node's fees. Any key's account can pay."""
    from verifier.network.chain.operator.money import plan_payment

    _require_one(amount, everything)
    address = None if recipient == "service" else read_address(recipient, "the recipient")
    return lambda position, sender: plan_payment(position, sender, address, amount)


@app.command()
@transaction
def claim() -> Planner:
    """Move the earnings to the operator's account."""
    from verifier.network.chain.operator.money import plan_claim

    return plan_claim


@app.command()
@transaction
def unbond(
    amount: OptionalAmount = None,
    everything: Annotated[bool, typer.Option("--all", help="The whole bond, to leave the network.")] = False,
) -> Planner:
    """Start the wait after which some of the bond can be withdrawn."""
    from verifier.network.chain.operator.bond import plan_unbonding

    _require_one(amount, everything)
    return lambda position, _: plan_unbonding(position, amount)


@app.command()
@transaction
def withdraw() -> Planner:
    """Take out what has finished unbonding."""
    from verifier.network.chain.operator.bond import plan_withdrawal

    return lambda position, _: plan_withdrawal(position)


@app.command("rotate-key")
@transaction
def rotate_key(proof_file: Proof) -> Planner:
    """Replace the service key, from the second epoch after this one."""
    from verifier.network.chain.operator.keys import plan_rotation
    from verifier.network.keystore import RotationProof
    from verifier.stored import read_document

    try:
        proof = read_document(RotationProof, proof_file)
    except BadInput as error:
        raise BadInput(f"{error}; `verifier keys prove --nonce N` makes the proof for a rotation") from None
    return lambda position, _: plan_rotation(position, proof)


@app.command("revoke-key")
@transaction
def revoke_key(
    reason: Annotated[Reason, typer.Option(help="What the chain records.")] = Reason.COMPROMISED,
) -> Planner:
    """End the service key's authority at once."""
    from verifier.network.chain.operator.keys import plan_revocation
    from verifier.network.chain.transactions import Revocation

    return lambda position, _: plan_revocation(position, Revocation[reason.name])


@app.command()
@transaction
def challenge(
    options: ChainOptions,
    task: Annotated[
        str, typer.Argument(metavar="TASK_ID", help="Beside the node, the start of one will do.")
    ],
) -> Planner:
    """Pay for a second round of verification of a Task."""
    from verifier.network.chain.operator.challenge import plan_challenge
    from verifier.node.journal.views import duty_status

    if not (task_id := _hash(task)):
        state_dir = options.settings("all 64 hex digits of the Task's id").state_dir
        task_id = bytes.fromhex(duty_status(state_dir, task)["task_id"])
    return lambda position, _: plan_challenge(position, task_id)
