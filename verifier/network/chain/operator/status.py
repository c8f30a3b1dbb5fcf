"""Everything that the chain holds about an operator, and what it should do next."""

from collections.abc import Iterator
from typing import Self

from verifier.errors import Unavailable
from verifier.network.chain import views
from verifier.network.chain.operator.plan import Position
from verifier.network.errors import quote
from verifier.protocol.records import Hash, Record
from verifier.protocol.signatures import account_address


class NextKey(Record):
    address: str
    balance: int
    effective_height: int


class KeyInUse(Record):
    address: str
    status: str
    nonce: int
    balance: int
    rotation: NextKey | None


class Maturing(Record):
    amount: int
    mature_height: int


class BondStatus(Record):
    status: str
    in_effect: int
    pending: int
    pending_until_height: int | None
    reserved: int
    free: int
    unbonding: list[Maturing]


class Jail(Record):
    count: int
    ban_at: int
    clean_duties_to_clear: int | None  # None once banned


class SupportStatus(Record):
    model_id: Hash
    repo_id: str
    is_fresh: bool
    lapses_at_height: int
    is_renewable: bool


class FeesPaid(Record):
    operator: int
    service: int  # by the current key and the one before it
    is_complete: bool


class OperatorStatus(Record):
    chain_id: str
    operator_address: str
    height: int
    epoch: int
    denom: str
    balance: int
    earnings: int
    fees_paid: FeesPaid | None  # None where no endpoint keeps an index of transactions
    service: KeyInUse | None
    bond: BondStatus | None
    jail: Jail | None
    support: list[SupportStatus]
    unsettled_duties: int
    raised_hands: int
    advice: tuple[str, ...] = ()

    @classmethod
    async def read(cls, position: Position) -> Self:
        chain, bond, node = position.chain, position.bond, position.node
        status = cls(
            chain_id=position.block.chain_id,
            operator_address=position.address,
            height=position.height,
            epoch=position.epoch,
            denom=position.hub.business_denom,
            balance=position.balance,
            earnings=await chain.earnings(position.address),
            fees_paid=await _fees_paid(position),
            service=await _service(position, position.key) if position.key else None,
            bond=await _bond(position, bond) if bond else None,
            jail=_jail(position.hub, bond) if bond else None,
            support=[
                SupportStatus(
                    model_id=model.model_id,
                    repo_id=model.repo_id,
                    is_fresh=support.is_fresh(position.epoch),
                    lapses_at_height=position.hub.start_of(support.support_fresh_until_epoch),
                    is_renewable=support.is_renewable,
                )
                for model, support in await position.supports()
            ],
            unsettled_duties=node.active_task_liability_count if node else 0,
            raised_hands=node.pending_stage_duty_count if node else 0,
        )
        return status.replace(advice=tuple(_advice(status, position)))


async def _service(position: Position, key: views.ServiceKey) -> KeyInUse:
    chain, denom, rotation = position.chain, position.hub.business_denom, None
    if pending := key.pending_rotation:
        address = account_address(pending.new_service_pubkey)
        balance = await chain.balance(address, denom)
        rotation = NextKey(address=address, balance=balance, effective_height=pending.effective_height)
    return KeyInUse(
        address=key.service_address,
        status=key.status,
        nonce=key.service_authorization_nonce,
        balance=await chain.balance(key.service_address, denom),
        rotation=rotation,
    )


async def _bond(position: Position, bond: views.Bond) -> BondStatus:
    epoch, entries = position.epoch, await position.chain.unbondings(position.address)
    return BondStatus(
        status=bond.status,
        in_effect=bond.in_effect(epoch),
        pending=bond.pending(epoch),
        pending_until_height=position.hub.start_of(bond.effective_bond_epoch)
        if bond.pending(epoch)
        else None,
        reserved=bond.reserved_liability,
        free=bond.free(epoch),
        unbonding=[Maturing(amount=entry.remaining, mature_height=entry.mature_height) for entry in entries],
    )


def _jail(hub: views.HubParams, bond: views.Bond) -> Jail:
    duties = bond.jail_count * hub.jail_clear_normal_action_count - bond.normal_action_count_since_jail
    return Jail(
        count=bond.jail_count,
        ban_at=hub.tombstone_jail_count_threshold,
        clean_duties_to_clear=None if bond.status == "TOMBSTONED" else max(0, duties),
    )


async def _fees_paid(position: Position) -> FeesPaid | None:
    key, denom = position.key, position.hub.business_denom
    services = {key.service_address} if key else set()
    if key and key.previous_service_pubkey:
        services.add(account_address(key.previous_service_pubkey))
    try:
        own, *others = [
            await position.chain.fees_paid(address, denom)
            for address in (position.address, *(services - {position.address}))
        ]
    except Unavailable:
        return None
    is_complete = all(is_whole for _, is_whole in (own, *others))
    return FeesPaid(operator=own[0], service=sum(paid for paid, _ in others), is_complete=is_complete)


def _advice(status: OperatorStatus, position: Position) -> Iterator[str]:
    bond, service = status.bond, status.service
    if status.earnings:
        yield "`verifier operator claim` moves the earnings to the operator's account."
    if position.is_banned:
        yield "The operator is banned for good, and the chain releases none of its bond."
        return
    if not bond or not service or not position.is_registered:
        first = position.money(position.hub.service_bond_min_initial)
        yield f"The operator has no bond. `verifier operator register` takes at least {first}."
        return
    if any(entry.mature_height <= status.height for entry in bond.unbonding):
        yield "`verifier operator withdraw` returns what has matured, once no duty or hand is open."
    if status.jail and status.jail.count and status.jail.count + 1 == status.jail.ban_at:
        yield "One more jailing is a ban, which locks the whole bond, and what is unbonding too."
    if bond.in_effect or bond.pending:
        yield from _obstacles(status, bond, service)


def _obstacles(status: OperatorStatus, bond: BondStatus, service: KeyInUse) -> Iterator[str]:
    """What stands between an operator that means to stay and its next duty."""
    if service.rotation and not service.rotation.balance:
        yield f"The next service key has no fees. Run `verifier operator send {service.rotation.address}`."
    if service.status != "ACTIVE":
        if not service.rotation:
            yield "The service key is revoked. `verifier operator rotate-key` is the way back."
        return
    if not service.balance:
        yield "The service account is empty, so no hand is raised. Run `verifier operator send service`."
    if bond.in_effect and sum(entry.amount for entry in bond.unbonding) >= bond.in_effect:
        yield "Half the bond or more is unbonding, so there are no duties until it has been withdrawn."
    if not status.support:
        yield f"No model is declared. Run `verifier operator declare MODEL{' --wait' * bool(bond.pending)}`."
    for support in status.support:
        if not support.is_fresh:
            yield f"Support for {quote(support.repo_id)} has ended. `verifier operator declare` restores it."
