"""`verifier operator status`: what the chain holds about an operator. It needs no key."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from verifier.cli.common import emit, show_table
from verifier.cli.facts import read_address
from verifier.cli.passwords import unlock
from verifier.cli.transact import ChainOptions
from verifier.errors import BadInput

if TYPE_CHECKING:
    from verifier.network.chain.operator.plan import Position
    from verifier.network.chain.operator.status import BondStatus, Jail, OperatorStatus

Row = tuple[str, str]


def status(
    options: ChainOptions,
    address: Annotated[
        str | None, typer.Argument(metavar="[ADDRESS]", help="The operator. By default the node's.")
    ] = None,
    key_file: Annotated[
        Path | None, typer.Option("--key", metavar="FILE", help="The operator's keystore, for its address.")
    ] = None,
) -> None:
    """Show balances, the bond, support, jail, earnings and fees."""
    import asyncio

    from verifier.network.chain.operator.plan import Position
    from verifier.network.chain.operator.status import OperatorStatus

    if address and key_file:
        raise BadInput("give either an address or --key")
    chain = options.connect()
    if key_file:
        address = unlock(key_file, options.password_file).address
    operator = read_address(address or options.settings("the operator's address").operator, "the operator")

    async def read() -> tuple[Position, OperatorStatus]:
        async with chain:
            position = await Position.read(chain, operator)
            return position, await OperatorStatus.read(position)

    position, found = asyncio.run(read())
    if options.as_json:
        emit(found.model_dump(mode="json"))
    else:
        show_table(*_rows(found, position), *(("next", line) for line in found.advice), header=False)


def _rows(status: "OperatorStatus", position: "Position") -> Iterator[Row]:
    from verifier.network.chain.operator.plan import count

    money = position.money
    yield "chain", f"{status.chain_id}, at height {status.height:,} in epoch {status.epoch:,}"
    yield "operator", f"{status.operator_address} holds {money(status.balance)}"
    if service := status.service:
        state = f"{service.status.lower()}, nonce {service.nonce}"
        yield "service key", f"{service.address} holds {money(service.balance)} ({state})"
        if rotation := service.rotation:
            start = position.when(rotation.effective_height)
            yield "next key", f"{rotation.address} holds {money(rotation.balance)}; it takes over at {start}"
    if status.bond and status.jail:
        yield from _bond_rows(status.bond, position)
        yield "jail", _jail(status.jail)
        hands = count(status.raised_hands, "hand")
        yield "duties", f"{status.unsettled_duties} not yet settled, and {hands} raised"
    for support in status.support:
        renewal = "the node renews it" if support.is_renewable else "a first clean duty makes it renewable"
        state = (
            f"until {position.when(support.lapses_at_height)}; {renewal}" if support.is_fresh else "has ended"
        )
        yield "support", f"{support.repo_id} {state}"
    yield "earnings", f"{money(status.earnings)} to claim"
    if paid := status.fees_paid:
        least = "" if paid.is_complete else "at least "
        yield "fees paid", f"{least}{money(paid.operator)} by the operator, and {paid.service:,} by the node"
    else:
        yield "fees paid", "unknown, since no endpoint keeps an index of transactions"


def _bond_rows(bond: "BondStatus", position: "Position") -> Iterator[Row]:
    money = position.money
    yield "bond", f"{money(bond.in_effect)} in effect: {bond.reserved:,} reserved, {bond.free:,} free"
    if bond.pending_until_height:
        yield "pending", f"{money(bond.pending)}, in effect from {position.when(bond.pending_until_height)}"
    for entry in bond.unbonding:
        is_mature = entry.mature_height <= position.height
        state = "ready to withdraw" if is_mature else f"until {position.when(entry.mature_height)}"
        yield "unbonding", f"{money(entry.amount)}, {state}"


def _jail(jail: "Jail") -> str:
    from verifier.network.chain.operator.plan import count

    if jail.clean_duties_to_clear is None:
        return "banned for good"
    if not jail.count:
        return "none"
    duties = count(jail.clean_duties_to_clear, "duty", "duties")
    return (
        f"{count(jail.count, 'jailing')}; {jail.ban_at} are a ban. Only {duties} with no fault can clear it"
    )
