"""Paying the bond in, and getting it back."""

from verifier.errors import BadInput
from verifier.network.chain import transactions
from verifier.network.chain.compatibility import wire_of
from verifier.network.chain.operator.plan import Plan, Position, count
from verifier.network.errors import quote
from verifier.network.keystore import KeyProof
from verifier.protocol.signatures import account_address


async def plan_registration(position: Position, proof: KeyProof, amount: int) -> Plan:
    operator = position.address
    proof.require_for(position.block.chain_id, operator)
    position.require_not_banned()
    if position.is_registered:
        is_revoked = position.key and not position.key.is_active
        way = "rotate-key` replaces its revoked key" if is_revoked else "top-up` adds to its bond"
        raise BadInput(f"{operator} is already registered; `verifier operator {way}")
    if amount < (least := position.hub.service_bond_min_initial):
        raise BadInput(f"the first bond must be at least {least:,}")
    position.require_funds(amount)
    service, effective = account_address(proof.service_pubkey), position.hub.start_of(position.epoch + 1)
    notes = [
        f"The bond is in effect from {position.when(effective)}. No model can be declared before that.",
        f"Taking it back takes {position.hub.service_unbonding_period_blocks:,} blocks.",
    ]
    notes += [
        f"It is too small for {quote(model.repo_id)}, which needs {position.money(model.support_min_stake)}."
        for model in await position.chain.models()
        if model.support_min_stake > amount
    ][:5]
    notes.append(
        f"A ban, after {count(position.hub.tombstone_jail_count_threshold, 'jailing')}, locks it for good."
    )
    if service == operator:
        notes.append("The service key is the operator's own. Whoever takes the node can move the bond.")
    if position.bond and position.bond.jail_count:
        notes.append(f"The operator keeps its {count(position.bond.jail_count, 'jailing')}.")
    if not await position.chain.balance(service, position.hub.business_denom):
        notes.append("The service account is empty. Fund it next, with `verifier operator send service`.")
    wire = await wire_of(position.chain)
    traps = [f"This node could not serve the chain, whose wire is {wire.age}: {wire.reason}."]
    return Plan(
        transactions.register_message(operator, proof.service_pubkey, proof.service_key_proof, amount),
        f"Register the service key {service} and bond {position.money(amount)}",
        {"service_address": service, "amount": amount, "effective_height": effective},
        notes,
        traps if wire.age != "same" else [],
        spends=amount,
    )


async def plan_top_up(position: Position, amount: int) -> Plan:
    bond = position.require_bond()
    position.require_not_banned()
    position.require_funds(amount)
    effective = position.hub.start_of(position.epoch + 1)
    notes = [f"The bond will be {position.money(bond.active_bond + amount)} from {position.when(effective)}."]
    if pending := bond.pending(position.epoch):
        notes.append(f"That includes {position.money(pending)} that you have already paid in.")
    return Plan(
        transactions.top_up_message(position.address, amount),
        f"Add {position.money(amount)} to the bond",
        {"amount": amount, "effective_height": effective},
        notes,
        spends=amount,
    )


async def plan_unbonding(position: Position, amount: int | None) -> Plan:
    """With no `amount`, the whole bond: the operator means to leave, so ending its duties is no trap."""
    bond, money = position.require_bond(), position.money
    in_effect, free = bond.in_effect(position.epoch), bond.free(position.epoch)
    is_leaving, amount = amount is None, amount or bond.active_bond
    if not amount:
        raise BadInput("nothing is bonded; `verifier operator withdraw` takes out what has matured")
    if amount > free:
        causes = [f"only {money(free)} of the bond is free"]
        if bond.reserved_liability:
            reserved = money(bond.reserved_liability)
            causes.append(f"{reserved} is reserved until its duties settle, so stop the node and wait")
        if pending := bond.pending(position.epoch):
            causes.append(
                f"{money(pending)} is pending until {position.when_epoch(bond.effective_bond_epoch)}"
            )
        raise BadInput("; ".join(causes))
    left, unbonding = in_effect - amount, bond.pending_unbonding_total + amount
    mature = position.height + 1 + position.hub.service_unbonding_period_blocks
    notes = [
        f"The bond falls at once, to {money(bond.active_bond - amount)}.",
        f"`verifier operator withdraw` returns the money from about {position.when(mature)}. "
        "It can be slashed until then.",
    ]
    traps = _locked_by_a_ban(position)
    if is_leaving:
        notes.append("The operator gets no more duties.")
    elif unbonding >= left:
        traps.append(
            f"{money(unbonding)} would be unbonding beside a bond of {money(left)}. With half or more "
            "unbonding, the operator gets no duties until it has withdrawn. To leave, pass --all."
        )
    else:
        traps += [
            f"{money(left)} is too small a bond for {quote(model.repo_id)}, "
            f"which needs {money(model.support_min_stake)}."
            for model, support in await position.supports()
            if support.is_fresh(position.epoch) and left < model.support_min_stake
        ]
    message = transactions.unbond_message(position.address, amount)
    return Plan(message, f"Unbond {money(amount)}", {"amount": amount, "mature_height": mature}, notes, traps)


async def plan_withdrawal(position: Position) -> Plan:
    bond, entries = position.require_bond(), await position.chain.unbondings(position.address)
    if not entries:
        raise BadInput("nothing is unbonding; run `verifier operator unbond` first")
    if not (mature := [entry for entry in entries if entry.mature_height <= position.height]):
        raise BadInput(
            f"nothing has matured; the first can be had at {position.when(entries[0].mature_height)}"
        )
    if position.node and position.node.is_engaged:
        raise BadInput(
            "the chain pays nothing out while the operator has a hand raised or a duty unsettled; "
            "stop the node, and wait until `verifier operator status` shows none"
        )
    amount, notes = sum(entry.remaining for entry in mature), []
    if len(mature) < len(entries):
        notes.append(f"More matures at {position.when(entries[len(mature)].mature_height)}.")
    elif not bond.active_bond:
        notes.append("This is the last of the bond, so the service key retires. To return, register again.")
    message = transactions.withdraw_message(position.address)
    return Plan(
        message, f"Withdraw {position.money(amount)}", {"amount": amount}, notes, _locked_by_a_ban(position)
    )


def _locked_by_a_ban(position: Position) -> list[str]:
    """Both messages need the node's row, which a ban deletes. A later chain may relent, so this is a trap."""
    if position.is_banned and not position.node:
        return ["The operator is banned, and the chain releases none of its bond."]
    return []
