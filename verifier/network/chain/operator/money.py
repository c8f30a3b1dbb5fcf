"""Claiming earnings, and sending coins."""

from verifier.errors import BadInput
from verifier.network.chain import transactions
from verifier.network.chain.operator.plan import Plan, Position
from verifier.network.chain.sender import Sender


async def plan_claim(position: Position, sender: Sender) -> Plan:
    if not (amount := await position.chain.earnings(position.address)):
        return Plan(None, "There are no earnings to claim. A duty pays when its Task settles", {"amount": 0})
    message = transactions.claim_message(position.address)
    fee = await sender.estimate(message)
    return Plan(
        message,
        f"Claim {position.money(amount)}",
        {"amount": amount},
        ["It goes to the operator's account at once."],
        [f"The fee of {position.money(fee)} would eat it all. Earnings keep."] if fee >= amount else [],
    )


async def plan_payment(position: Position, sender: Sender, recipient: str | None, amount: int | None) -> Plan:
    """With no `recipient`, to the service account. With no `amount`, all but the fee."""
    if not recipient and not position.is_registered:
        raise BadInput(
            f"{position.address} is no registered operator, so it has no service account; give an address"
        )
    recipient = recipient or position.require_key().service_address
    if recipient == position.address:
        raise BadInput(f"{recipient} is this key's own address")
    position.require_funds(amount or 1)
    denom = position.hub.business_denom
    fee = await sender.estimate(transactions.payment_message(position.address, recipient, amount or 1, denom))
    # The gas of the final message may differ a little from that of the one just simulated.
    if (amount := amount or position.balance - fee - fee // 10) <= 0:
        raise BadInput(
            f"{position.address} holds {position.money(position.balance)}, which the fee would eat"
        )
    notes, traps = ["It arrives at once, and cannot be taken back."], []
    if position.key and recipient == position.key.service_address:
        notes.append("That is the service account, from which the node pays its fees.")
        if not position.key.is_active:
            traps.append("The service key is revoked, so the node cannot use this, and a thief could.")
    elif not await position.chain.account(recipient):
        notes.append("The chain has never seen that address, so check it.")
    if position.balance - amount - fee < await sender.fee():
        if position.is_registered:
            traps.append(
                "The operator would have too little left to pay for a claim, a revocation or a withdrawal."
            )
        elif await _pays_the_fees_of(position, recipient):
            traps.append(
                "This is that operator's service key, and its node could no longer pay for a rescue."
            )
        else:
            notes.append("It leaves too little for another fee. A node with this key would take no new duty.")
    return Plan(
        transactions.payment_message(position.address, recipient, amount, denom),
        f"Send {position.money(amount)} to {recipient}",
        {"recipient": recipient, "amount": amount},
        notes,
        traps,
        spends=amount,
    )


async def _pays_the_fees_of(position: Position, operator: str) -> bool:
    """No query leads from a service key to its operator, so only the recipient can be asked about."""
    key, bond = await position.chain.service_key(operator), await position.chain.bond(operator)
    is_its_key = key is not None and key.is_active and key.service_address == position.address
    return is_its_key and bond is not None and bool(bond.active_bond or bond.reserved_liability)
