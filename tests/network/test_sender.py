"""Transactions against the devnet's chain, which checks signatures, sequences, fees and timeouts."""

import asyncio
from contextlib import suppress
from decimal import Decimal

import pytest

from support.network import model
from verifier.errors import Unavailable
from verifier.network.chain.client import Chain
from verifier.network.chain.fees import FALLBACK_GAS, MAX_GAS, MAX_PRICE, USUAL_PRICE
from verifier.network.chain.sender import LIFETIME_BLOCKS, Sender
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
    assert before - account.balance == sent.fee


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
    async with Chain(node.net.chain_urls, firm_seconds=0) as chain:
        with pytest.raises(Unavailable, match="expired at height"):
            await Sender(chain, node.identity.key).included(lost)


async def test_refusals_name_their_cause_and_spend_nothing(node, sender):
    _, ballot = await node.select()
    with pytest.raises(TransactionRejected, match="failed to execute"):
        await sender.commit(ballot.commit().signed_with(SigningKey()))
    with pytest.raises(TransactionRejected, match="insufficient fee"):
        await Sender(node.chain, node.identity.key, gas_price=0.004).commit(ballot.commit())
    with pytest.raises(TransactionRejected, match="does not exist; send it some uusdc"):
        await Sender(node.chain, SigningKey()).commit(ballot.commit())
    with pytest.raises(TransactionRejected, match="expir"):
        await sender.commit(ballot.commit().replace(expiry_height=1).signed_with(node.identity.key))
    await node.step()
    assert (await node.chain.account(node.identity.key.address)).sequence == 0


async def test_rescue_goes_ahead_without_a_simulation(node, sender, monkeypatch):
    async def refuse(_):
        raise Unavailable("code 12")

    monkeypatch.setattr(node.chain, "simulate", refuse)
    sent = await sender.commit((await node.select())[1].commit())
    assert sent.gas == FALLBACK_GAS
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


@pytest.mark.parametrize("refusal", [(13, "insufficient fee"), (32, "account sequence mismatch, expected 1")])
async def test_payment_that_one_endpoint_refused_and_a_silent_one_took_is_made_once(
    node, monkeypatch, refusal
):
    broadcast, key = node.chain.broadcast, node.operator.operator_key

    async def hear_only_the_refusal(encoded):
        monkeypatch.setattr(node.chain, "broadcast", broadcast)
        assert (await broadcast(encoded)).is_accepted
        return TransactionResult(codespace="sdk", code=refusal[0], raw_log=refusal[1])

    monkeypatch.setattr(node.chain, "broadcast", hear_only_the_refusal)
    before = (await node.chain.bond(key.address)).active_bond
    with suppress(TransactionRejected):
        await Sender(node.chain, key).send(top_up_message(key.address, 5))
    await node.step(2)
    assert (await node.chain.bond(key.address)).active_bond == before + 5


async def test_rescue_lands_through_an_endpoint_that_lags_by_more_than_a_lifetime(node, sender, monkeypatch):
    """Its mempool takes what the validators drop as timed out, and nobody says so."""
    broadcast, lag = node.chain.broadcast, LIFETIME_BLOCKS + 1

    async def lagging_height():
        return node.net.height - lag

    async def keep_quiet(encoded):
        await broadcast(encoded)
        return TransactionResult()

    await node.step(lag)
    commit = (await node.select())[1].commit()
    monkeypatch.setattr(node.chain, "height", lagging_height)
    monkeypatch.setattr(node.chain, "broadcast", keep_quiet)
    for _ in range(LIFETIME_BLOCKS + 1):
        await sender.commit(commit)
        await node.step()
    assert await node.chain.commit(commit.task_id, 1, node.operator.address)


def ask(node, price):
    for endpoint in node.net.endpoints:
        endpoint.minimum_gas_price = Decimal(price)


@pytest.mark.parametrize("price", ["0", "0.005", "0.025"])
async def test_fee_follows_the_endpoints_least_price(node, sender, price):
    ask(node, price)
    sent = await sender.commit((await node.select())[1].commit())
    assert 0 <= sent.fee - sent.gas * Decimal(price) < 1
    await land(node, sender, sent)


async def test_price_that_has_risen_is_met_at_once(node, sender):
    await sender.fee()
    ask(node, "0.09")
    await land(node, sender, await sender.commit((await node.select())[1].commit()))


async def test_endpoint_cannot_drain_the_account(node, sender, monkeypatch):
    async def exaggerate(_):
        return 10**15

    monkeypatch.setattr(node.chain, "simulate", exaggerate)
    node.net.endpoints[0].minimum_gas_price = Decimal(1000)
    sent = await sender.commit((await node.select())[1].commit())
    assert sent.fee == MAX_GAS * MAX_PRICE == 500_000
    await land(node, sender, sent)  # through the other endpoint
    assert "asks 1000 uusdc" in await sender.price_problem()
    assert not await Sender(node.chain, node.identity.key, gas_price=1000).price_problem()


@pytest.mark.parametrize("has_index", [True, False])
async def test_gas_grows_after_running_out(node, sender, monkeypatch, has_index):
    async def refuse(_):
        raise Unavailable("transaction indexing is disabled")

    if not has_index:
        monkeypatch.setattr(node.chain, "transaction", refuse)
    commit = (await node.select())[1].commit()
    node.net.transactions.extra_gas, limits = 700_000, []
    while not await node.chain.commit(commit.task_id, 1, node.operator.address):
        limits.append((await sender.commit(commit)).gas)
        await node.step(1 if has_index else LIFETIME_BLOCKS)
    assert limits == [limits[0], 2 * limits[0], 4 * limits[0]]


async def test_free_transaction_that_no_validator_took_is_offered_the_usual_price(node, sender, monkeypatch):
    async def swallow(_):
        return TransactionResult()

    ask(node, "0")
    commit = (await node.select())[1].commit()
    with monkeypatch.context() as patch:
        patch.setattr(node.chain, "broadcast", swallow)
        assert (await sender.commit(commit)).fee == 0
    await node.step(LIFETIME_BLOCKS)
    sent = await sender.commit(commit)
    assert sent.fee >= sent.gas * USUAL_PRICE
    await land(node, sender, sent)


@pytest.mark.parametrize("error", [1_000_000, -25])
async def test_wrong_height_stops_no_rescue(node, sender, monkeypatch, error):
    async def wrong_height():
        return node.net.height + error

    await node.step(30)
    commit = (await node.select())[1].commit()
    monkeypatch.setattr(node.chain, "height", wrong_height)
    await land(node, sender, await sender.commit(commit))
