"""An operator's messages and their traps, sent as signed transactions and read back over REST."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.devnet import World, bundled_model, clients_of, modelless_task
from verifier.devnet.chain import bonds, support
from verifier.devnet.chain.rules import Conflict, Refused
from verifier.devnet.net import PLENTY
from verifier.devnet.peers import Ballot, Operator, Script
from verifier.network.chain import transactions as messages
from verifier.network.chain.sender import Sender
from verifier.network.errors import TransactionRejected
from verifier.network.identity import registration_digest, rotation_digest
from verifier.protocol.signatures import SigningKey

pytestmark = pytest.mark.anyio
MODEL, STAKE, EPOCH = bundled_model().profile.model_id, 10**6, 120


class Owner:
    """An operator at its keyboard."""

    def __init__(self, net, clients):
        self.net, self.chain, self.operator = net, clients.chain, clients.operator
        self.address = self.operator.address

    async def send(self, message):
        await self.chain.latest_block()
        sender = Sender(self.chain, self.operator.operator_key)
        sent = await sender.send(message)
        self.net.step()
        await sender.included(sent)
        return sent

    async def is_refused(self, message, reason):
        with pytest.raises(TransactionRejected, match=reason):
            await self.send(message)

    def registration(self, amount=STAKE, key=None):
        key = key or self.operator.service_key
        proof = key.sign(registration_digest(self.net.chain_id, self.address, key.public_key))
        return messages.register_message(self.address, key.public_key, proof, amount)

    def rotation(self, key, nonce=1):
        proof = key.sign(rotation_digest(self.net.chain_id, self.address, key.public_key, nonce))
        return messages.rotate_message(self.address, key.public_key, proof, nonce)

    def revocation(self):
        return messages.revoke_message(self.address, 1, messages.Revocation(1))

    @property
    def is_eligible(self):
        hub = self.net.chain.hub
        return self.address in hub.pool.members and hub.may_verify(hub.nodes[self.address], MODEL)

    def step_to(self, height):
        self.net.step(height - self.net.height)


@pytest.fixture
def owner(net, node):
    return Owner(net, node)


@pytest.fixture
async def newcomer(net):
    async with clients_of(net, Operator()) as clients:
        net.fund(clients.operator.address)
        yield Owner(net, clients)


async def test_a_first_bond_counts_for_nothing_until_the_next_epoch(newcomer, node):
    me, forged = newcomer.address, newcomer.registration()
    forged.action.register.service_key_proof = bytes(64)
    await newcomer.is_refused(forged, "proof")
    await newcomer.is_refused(newcomer.registration(STAKE - 1), "below")
    await newcomer.is_refused(newcomer.registration(key=node.operator.service_key), "already bound")
    await newcomer.send(newcomer.registration())
    await newcomer.is_refused(newcomer.registration(), "already registered")
    await newcomer.is_refused(messages.declare_message(me, MODEL), "support_min_stake")
    bond = await newcomer.chain.bond(me)
    assert (bond.active_bond, bond.in_effect(0), bond.in_effect(1), bond.status) == (
        STAKE,
        0,
        STAKE,
        "REGISTERED",
    )
    newcomer.step_to(EPOCH)
    assert not newcomer.is_eligible
    await newcomer.send(messages.declare_message(me, MODEL))
    await newcomer.send(messages.top_up_message(me, 5))
    bond = await newcomer.chain.bond(me)
    assert (bond.in_effect(1), bond.in_effect(2), newcomer.is_eligible) == (STAKE, STAKE + 5, True)


async def test_a_payment_creates_its_account_and_fees_are_listed(owner):
    stranger = SigningKey().address
    await owner.is_refused(
        messages.payment_message(owner.address, stranger, 2 * PLENTY, "uusdc"), "insufficient"
    )
    await owner.is_refused(messages.payment_message(owner.address, stranger, 1, "uatom"), "only uusdc")
    sent = await owner.send(messages.payment_message(owner.address, stranger, 7, "uusdc"))
    assert await owner.chain.balance(stranger, "uusdc") == 7 and await owner.chain.account(stranger)
    assert await owner.chain.balance(owner.address, "uusdc") == PLENTY - 7 - sent.fee
    assert await owner.chain.fees_paid(owner.address, "uusdc") == (sent.fee, True)


async def test_pay_is_read_at_settlement_and_claimed_whole(net, owner, duty):
    me, task_id, ballot = owner.address, duty.facts.task_id, Ballot(duty, owner.operator)
    async with clients_of(net, owner.operator) as service:
        await service.sender.commit(ballot.commit())
        net.step()
        await service.sender.reveal(ballot.reveal())
    net.step()
    assert (await owner.chain.settlement(task_id), await owner.chain.earnings(me)) == (None, 0)
    net.step(20)
    assert (await owner.chain.settlement(task_id)).paid(me) == await owner.chain.earnings(me) == 40
    assert (await owner.chain.budget(task_id)).slot(40, 3) == 40
    disabled = messages.claim_message(me)
    disabled.claim_class = 3
    await owner.is_refused(disabled, "disabled")
    fees = sum([(await owner.send(messages.claim_message(me))).fee for _ in range(2)])
    assert (await owner.chain.balance(me, "uusdc"), await owner.chain.earnings(me)) == (PLENTY + 40 - fees, 0)


async def test_unbonding_half_the_bond_stops_duties_until_it_is_withdrawn(net, owner):
    me = owner.address
    await owner.send(messages.unbond_message(me, PLENTY // 2 - 1))
    assert owner.is_eligible
    await owner.send(messages.unbond_message(me, 1))
    assert not owner.is_eligible
    first, second = sorted(await owner.chain.unbondings(me), key=lambda entry: entry.mature_height)
    early = messages.withdraw_message(me)
    early.locator.by_id.id = first.unbonding_id
    await owner.is_refused(early, "matures at")
    owner.step_to(first.mature_height - 1)
    await owner.send(messages.withdraw_message(me))
    assert await owner.chain.unbondings(me) == [second] and owner.is_eligible


async def test_leaving_waits_for_settlement_and_a_jailing_survives_it(net, owner, duty):
    me = owner.address
    await owner.is_refused(messages.unbond_message(me, PLENTY), "available bond")
    await owner.is_refused(messages.withdraw_message(me), "open task liabilities")
    net.step(45)
    await owner.send(messages.unbond_message(me, PLENTY))
    assert (await owner.chain.bond(me)).status == "UNBONDING"
    await owner.is_refused(messages.top_up_message(me, STAKE - 1), "below")
    net.step(240)
    await owner.send(messages.withdraw_message(me))
    assert ((await owner.chain.bond(me)).status, await owner.chain.service_key(me)) == ("EXITED", None)
    assert await owner.chain.balance(me, "uusdc") > 1.9 * PLENTY
    await owner.is_refused(messages.top_up_message(me, STAKE), "not found")
    await owner.send(owner.registration())
    assert (await owner.chain.bond(me)).jail_count == 1


def test_at_most_16_unbondings_are_open():
    world = World(Script())
    for _ in range(16):
        bonds.unbond(world.hub, world.names[0], 1)()
    with pytest.raises(Refused, match="too many"):
        bonds.unbond(world.hub, world.names[0], 1)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 2 * STAKE)), max_size=25))
def test_no_order_of_an_operators_messages_makes_or_loses_money(moves):
    world = World(epoch_length_blocks=4, service_unbonding_period_blocks=3)
    hub, operator = world.hub, Operator()
    me, key = operator.address, operator.service_key
    proof = key.sign(registration_digest(hub.params.chain_id, me, key.public_key))
    rules = (
        lambda amount: bonds.register(hub, me, key.public_key, proof, amount),
        lambda amount: bonds.top_up(hub, me, amount),
        lambda amount: bonds.unbond(hub, me, amount),
        lambda _: bonds.unbond(hub, me, hub.free_bond(hub.node(me))),
        lambda amount: bonds.withdraw(hub, me, max_items=amount % 3),
        lambda amount: bonds.send(hub, me, key.address, amount),
    )
    hub.fund(me, 4 * STAKE)
    for choice, amount in [(0, STAKE), *moves]:
        with suppress(Refused):
            rules[choice](amount)()
        world.step(2)
        node = hub.node(me)
        holdings = [node.bond, node.unbonding, *(account.balance for account in hub.accounts.values())]
        assert sum(holdings) == 4 * STAKE and min(holdings) >= 0 and hub.effective_bond(node) <= node.bond


async def test_a_rotation_takes_effect_at_its_height_with_a_duty_open(net, owner):
    me, new = owner.address, SigningKey()
    await owner.is_refused(owner.rotation(new, nonce=2), "nonce")
    await owner.is_refused(owner.rotation(owner.operator.service_key), "already bound")
    await owner.send(owner.rotation(new))
    await owner.is_refused(owner.rotation(SigningKey()), "already pending")
    assert (await owner.chain.service_key(me)).pending_rotation.effective_height == 2 * EPOCH
    owner.step_to(2 * EPOCH - 3)
    task_id = net.submit(modelless_task(), [me, net.add_peer().address, net.add_peer().address])
    net.step()
    ballot = Ballot(net.chain.round(task_id, 1), owner.operator)
    async with clients_of(net, owner.operator) as service:
        await service.sender.commit(ballot.commit())
        net.step()
        await service.sender.reveal(ballot.reveal())  # for the very block of the rotation
    net.step()
    key = await owner.chain.service_key(me)
    assert (key.public_key_for(1), key.public_key_for(2)) == (
        owner.operator.service_key.public_key,
        new.public_key,
    )
    assert (key.pending_rotation, key.previous_retired_height) == (None, 2 * EPOCH)
    assert me not in net.chain.round(task_id, 1).reveals
    net.fund(new.address)
    await Sender(owner.chain, new).reveal(
        ballot.reveal().replace(service_authorization_nonce=2).signed_with(new)
    )
    net.step()
    entry = net.ledger.duty(task_id, me)
    assert (entry.conduct, entry.conflicts) == ("revealed", set())
    await owner.is_refused(owner.rotation(SigningKey(), nonce=2), f"until height {2 * EPOCH + 9601}")


async def test_a_revocation_jails_for_open_duties_and_cancels_a_rotation_each_time(net, owner, duty):
    me, new = owner.address, SigningKey()
    for _ in range(2):
        await owner.send(owner.rotation(new))
        await owner.send(owner.revocation())
        key = await owner.chain.service_key(me)
        assert (key.is_active, key.pending_rotation, key.service_authorization_nonce) == (False, None, 1)
    async with clients_of(net, owner.operator) as service:
        with pytest.raises(TransactionRejected, match="not active"):
            await service.sender.commit(Ballot(duty, owner.operator).commit())
        with pytest.raises(TransactionRejected, match="service address"):
            await service.sender.report(duty.facts.task_id, 1, b"\x07", duty.commit_deadline)
    await owner.is_refused(messages.declare_message(me, MODEL), "not active")
    await owner.send(owner.rotation(new))
    owner.step_to(2 * EPOCH)
    assert (await owner.chain.bond(me)).jail_count == 1
    assert not (await owner.chain.model_support(me, MODEL)).declared_support
    await owner.send(messages.declare_message(me, MODEL))
    assert owner.is_eligible


async def test_anyone_can_pay_for_a_challenge_while_its_window_is_open(net, newcomer):
    peers = [net.add_peer().address for _ in range(6)]
    early, late = (net.submit(modelless_task(), peers[:3]) for _ in range(2))
    net.step(3)
    await newcomer.send(messages.challenge_message(early, 10**6, newcomer.address))
    net.step(10)
    await newcomer.is_refused(messages.challenge_message(late, 10**6, newcomer.address), "window has closed")
    assert (await newcomer.chain.verification_round(early, 2)).round_outcome == "CONCURRED"
    assert set((await net.closed(early, 2)).selected) == set(peers[3:])


def confirmation(world, place, expiry=10**5):
    return messages.SupportConfirmation(
        chain_id=world.hub.params.chain_id,
        epoch_index=world.hub.epoch,
        operator_address=world.names[place],
        supported_models=(MODEL,),
        service_authorization_nonce=1,
        expiry_height=expiry,
    ).signed_with(world.peers[place].operator.service_key)


def test_support_is_renewed_only_once_a_duty_has_activated_it_and_in_jail_too():
    world = World(*[Script()] * 3, epoch_length_blocks=100, support_window_epochs=2)
    hub, node = world.hub, world.nodes[0]
    world.step_to(100)
    support.confirm(hub, stale := confirmation(world, 0))()
    support.declare(hub, node.operator, MODEL, inference=False, verification=True)()
    assert node.support[MODEL].fresh_until_epoch == 2
    with pytest.raises(Conflict):
        support.confirm(hub, confirmation(world, 0, expiry=999))
    world.settle(world.open())
    assert node.support[MODEL].fresh_until_epoch == 3
    with pytest.raises(Refused, match="cannot be dropped"):
        support.declare(hub, node.operator, MODEL, inference=True, verification=False)
    world.step_to(200)
    node.jail_count = 1
    with pytest.raises(Refused, match="current epoch"):
        support.confirm(hub, stale)
    support.confirm(hub, confirmation(world, 0))()
    world.step_to(300)
    support.confirm(hub, confirmation(world, 1))()  # accepted, though it renews nothing
    assert [hub.may_verify(one, MODEL) for one in world.nodes] == [True, False, False]
    support.declare(hub, world.names[1], MODEL, inference=False, verification=True)()
    assert hub.may_verify(world.nodes[1], MODEL)
