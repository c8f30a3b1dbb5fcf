"""Transactions against the devnet's chain, which checks signatures, sequences, fees and timeouts."""

import asyncio

import pytest

from support.network import model
from verifier.errors import Unavailable
from verifier.network.chain.sender import FALLBACK_GAS, LIFETIME_BLOCKS, Sender
from verifier.network.chain.transactions import top_up_message
from verifier.network.chain.views import TransactionResult
from verifier.network.errors import TransactionRejected
from verifier.protocol.signatures import SigningKey

pytestmark = pytest.mark.anyio


@pytest.fixture
def sender(node):
    return Sender(node.chain, node.identity.key)


async def land(node, sender, *sent):
    await node.step()
    assert [await sender.included(one) for one in sent] == [node.net.height] * len(sent)


async def test_self_rescue_commits_and_reveals(node, sender):
    task, ballot = await node.select()
    await land(node, sender, await sender.commit(ballot.commit()))
    await land(node, sender, await sender.reveal(ballot.reveal()))
    assert (await node.chain.verification_round(task.facts.task_id, 1)).verdict == "PASS"


async def test_report_and_support_confirmation_land(node, sender):
    task, ballot = await node.select()
    report = await sender.report(task.facts.task_id, 1, b"\x07", ballot.commit().expiry_height)
    await land(node, sender, report, await sender.confirm_support(node.identity, [model().profile.model_id]))
    [row] = await node.chain.reports(task.facts.task_id, 1)
    assert (row.verifier_operator_address, row.unavailable_task_builder_bitmap) == (
        node.operator.address,
        b"\x07",
    )
    assert await node.chain.has_confirmed_support(node.operator.address, 0)


async def test_many_at_once_share_a_block_even_across_a_restart(node, sender):
    commits = [(await node.select())[1].commit() for _ in range(4)]
    sent = await asyncio.gather(*map(sender.commit, commits[:3]))
    restarted = Sender(node.chain, node.identity.key)
    await land(node, sender, *sent, await restarted.commit(commits[3]))


async def test_repeat_costs_no_second_fee(node, sender):
    _, ballot = await node.select()
    account = node.net.chain.hub.accounts[node.identity.key.address]
    before, sent = account.balance, await sender.commit(ballot.commit())
    assert await sender.commit(ballot.commit()) == sent
    await node.step()
    assert await sender.commit(ballot.commit()) == sent
    await node.step()
    assert before - account.balance == sent.fee < FALLBACK_GAS


async def test_lost_transaction_does_not_block_the_next(node, sender, monkeypatch):
    async def swallow(_):
        return TransactionResult()

    first, second = [(await node.select())[1].commit() for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.setattr(node.chain, "broadcast", swallow)
        lost = await sender.commit(first)
    assert lost.timeout_height == node.net.height + LIFETIME_BLOCKS
    await land(node, sender, await sender.commit(second))
    await land(node, sender, await sender.commit(first))
    await node.step(LIFETIME_BLOCKS)
    with pytest.raises(Unavailable, match="in no block"):
        await sender.included(lost)


async def test_refusals_name_their_cause_and_spend_nothing(node, sender):
    _, ballot = await node.select()
    with pytest.raises(TransactionRejected, match="failed to execute"):
        await sender.commit(ballot.commit().signed_with(SigningKey()))
    with pytest.raises(TransactionRejected, match="insufficient fee"):
        await Sender(node.chain, node.identity.key, gas_price=0.5).commit(ballot.commit())
    with pytest.raises(TransactionRejected, match="does not exist; send it some uusdc"):
        await Sender(node.chain, SigningKey()).commit(ballot.commit())
    with pytest.raises(TransactionRejected, match="deadline"):
        await sender.commit(ballot.commit().replace(expiry_height=node.net.height))
    await node.step()
    assert (await node.chain.account(node.identity.key.address)).sequence == 0


async def test_rescue_goes_ahead_without_a_simulation(node, sender, monkeypatch):
    async def refuse(_):
        raise Unavailable("code 12")

    monkeypatch.setattr(node.chain, "simulate", refuse)
    sent = await sender.commit((await node.select())[1].commit())
    assert sent.fee == FALLBACK_GAS
    await land(node, sender, sent)


async def test_transaction_that_another_endpoint_delivered_is_not_sent_twice(node, monkeypatch):
    broadcast, key = node.chain.broadcast, node.operator.operator_key

    async def twice(encoded):
        await broadcast(encoded)
        await node.step()
        return await broadcast(encoded)

    monkeypatch.setattr(node.chain, "broadcast", twice)
    before = (await node.chain.bond(key.address)).active_bond
    await Sender(node.chain, key).send(top_up_message(key.address, 5))
    assert (await node.chain.bond(key.address)).active_bond == before + 5
