"""What every transaction of `verifier operator` goes through: plan, simulate, explain, ask, send."""

import inspect
import math
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from verifier.cli.common import ConfigFile, Json, note
from verifier.cli.facts import present
from verifier.cli.passwords import PasswordFile, unlock
from verifier.errors import BadInput, Unavailable

if TYPE_CHECKING:
    from google.protobuf.message import Message

    from verifier.network.chain.client import Chain
    from verifier.network.chain.operator.plan import Plan, Position
    from verifier.network.chain.sender import Sender, Sent
    from verifier.node.settings import Settings

Planner = Callable[["Position", "Sender"], Awaitable["Plan"]]
LIFETIME_BLOCKS = 50
POLL_SECONDS = 0.5


@dataclass(frozen=True, kw_only=True)
class ChainOptions:
    endpoints: Annotated[
        list[str] | None,
        typer.Option(
            "--chain",
            metavar="URL",
            help="The chain's REST endpoint; repeat for fallbacks. By default the node's.",
        ),
    ] = None
    chain_id: Annotated[str | None, typer.Option(help="Refuse an endpoint that serves another chain.")] = None
    ca_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Authorities to trust beside the public ones.")
    ] = None
    config: ConfigFile = None
    password_file: PasswordFile = None
    as_json: Json = False

    def settings(self, missing: str) -> "Settings":
        from verifier.node.settings import DEFAULT_CONFIG, load_settings, read_variables

        if not (self.config or DEFAULT_CONFIG.exists() or read_variables()):
            raise BadInput(f"give {missing}, or a node's settings with --config")
        return load_settings(self.config)

    def connect(self) -> "Chain":
        from verifier.network.chain.client import Chain

        if self.endpoints:
            return Chain(self.endpoints, self.chain_id, ca_file=self.ca_file)
        chain = self.settings("the chain's REST endpoint with --chain").chain
        return Chain(chain.endpoints, self.chain_id or chain.id, ca_file=self.ca_file or chain.ca_file)


@dataclass(frozen=True, kw_only=True)
class SigningOptions(ChainOptions):
    key_file: Annotated[Path, typer.Option("--key", metavar="FILE", help="The operator's keystore file.")]
    gas_price: Annotated[
        float | None, typer.Option(min=0, help="uusdc for each gas. By default the endpoint's least.")
    ] = None
    yes: Annotated[bool, typer.Option("--yes", help="Send without asking.")] = False
    force: Annotated[bool, typer.Option("--force", help="Go ahead despite a warning.")] = False
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Simulate and explain, but send nothing.")] = (
        False
    )


def with_options(kind: type[ChainOptions], command: Callable[..., None]) -> Callable[..., None]:
    """Typer sees the fields of `kind` as options. The command gets them as one first argument."""
    shared = inspect.signature(kind).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]

    @wraps(command)
    def run(**given: Any) -> None:
        command(kind(**{name: given.pop(name) for name in shared}), **given)

    vars(run)["__signature__"] = inspect.Signature([*own, *shared.values()])
    run.__annotations__ = {each.name: each.annotation for each in (*own, *shared.values())}
    return run


def transaction(command: Callable[..., Planner]) -> Callable[..., None]:
    """The command reads its own arguments and says how to plan, before a password is asked for."""
    takes_options = "options" in inspect.signature(command).parameters

    @wraps(command)
    def run(options: SigningOptions, **given: Any) -> None:
        facts = _transact(options, command(options, **given) if takes_options else command(**given))
        if options.as_json or facts["transaction"]:  # otherwise all has been said
            present(facts, options.as_json)

    return with_options(SigningOptions, run)


def _transact(options: SigningOptions, planner: Planner) -> dict[str, object]:
    import asyncio

    from verifier.network.chain.operator.plan import Position
    from verifier.network.chain.sender import Sender

    if options.gas_price is not None and not math.isfinite(options.gas_price):
        raise BadInput("--gas-price must be a number")
    chain, key = options.connect(), unlock(options.key_file, options.password_file)
    price = options.gas_price
    if price is None and not options.endpoints:
        price = options.settings("--chain").chain.gas_price
    sender = Sender(chain, key, gas_price=price, lifetime_blocks=LIFETIME_BLOCKS)

    async def prepare() -> tuple["Position", "Plan", int]:
        position = await Position.read(chain, key.address)
        plan = await planner(position, sender)
        if plan.traps and not (options.force or options.dry_run):
            raise BadInput(f"nothing was sent. {' '.join(plan.traps)} --force goes ahead anyway.")
        return position, plan, await _fee(position, plan, sender)

    with asyncio.Runner() as runner:
        try:
            position, plan, fee = runner.run(prepare())
            _explain(position, plan, fee)
            result: dict[str, object] = {"transaction": None, "height": None, "fee": fee}
            if plan.message and not options.dry_run:
                if not options.yes:
                    _confirm("Send it?")
                if plan.not_before:
                    note(f"Waiting for {position.when(plan.not_before)}. Ctrl-C sends nothing.")
                    runner.run(_reach(chain, plan.not_before))
                sent = runner.run(_send(sender, plan.message, plan.deadline))
                note(f"Sent transaction {sent.hash.hex()}. Waiting for its block.")
                height = runner.run(sender.included(sent, POLL_SECONDS))
                result = {"transaction": sent.hash.hex(), "height": height, "fee": sent.fee}
        finally:
            runner.run(chain.close())
    signer = {"chain_id": position.block.chain_id, "operator_address": key.address}
    warnings = {"warnings": plan.traps} if plan.traps and options.as_json else {}
    return {**signer, **plan.facts, **result, **warnings}


async def _fee(position: "Position", plan: "Plan", sender: "Sender") -> int:
    if not plan.message:
        return 0
    fee = await (sender.fee() if plan.not_before else sender.estimate(plan.message))
    if position.balance < plan.spends + fee:
        needed = position.money(plan.spends + fee)
        raise BadInput(f"{position.address} holds {position.balance:,}, and with the fee this takes {needed}")
    if problem := await sender.price_problem():
        raise BadInput(f"{problem}; if that is right, offer it with --gas-price")
    return fee


def _explain(position: "Position", plan: "Plan", fee: int) -> None:
    if not plan.message:
        note(f"{plan.summary}.")
        return
    note(f"{plan.summary}, as {position.address} on {position.block.chain_id}.")
    for line in (*plan.notes, f"The fee is about {position.money(fee)}."):
        note(f"  {line}")
    for trap in plan.traps:
        note(f"warning: {trap}")


def _confirm(question: str) -> None:
    typer.echo(f"{question} [y/N] ", err=True, nl=False)
    if sys.stdin.buffer.readline(64).strip().lower() not in (b"y", b"yes"):
        raise BadInput("not confirmed, so nothing was sent; answer y, or pass --yes")


async def _send(sender: "Sender", message: "Message", deadline: int | None) -> "Sent":
    """A refusal is one endpoint's word, so it is no surer than a silence."""
    try:
        return await sender.send(message, deadline)
    except Unavailable as error:
        advice = (
            f"it may still have arrived, so see `operator status` in {LIFETIME_BLOCKS} blocks, before a retry"
        )
        raise type(error)(f"{error}; {advice}") from None


async def _reach(chain: "Chain", height: int) -> None:
    """Until the state has that height too, which can be a block after the header. It outwaits an outage."""
    import asyncio

    while True:
        try:
            if (left := height + 1 - (await chain.latest_block()).height) <= 0:
                return
        except Unavailable:
            left = 100
        await asyncio.sleep(POLL_SECONDS * min(max(left / 100, 1), 20))
