"""The chain's REST gateway, read through the node's own client."""

import asyncio
import re
from base64 import b64decode, b64encode

import pytest

from support.devnet import bundled_model, modelless_task
from support.shared import vectors
from verifier.devnet.chain.params import Params
from verifier.devnet.chain.rules import Refused
from verifier.devnet.net import PLENTY, Devnet
from verifier.devnet.peers import Ballot, Script
from verifier.errors import Unavailable
from verifier.network.chain import transactions
from verifier.network.errors import NotYet, TransactionRejected
from verifier.network.identity import Participant
from verifier.protocol.framing import digest
from verifier.protocol.messages import result_commitment
from verifier.protocol.signatures import SigningKey

pytestmark = pytest.mark.anyio
PROFILE = bundled_model().profile


async def test_the_registry_reads_back(net, node):
    chain, operator = node.chain, node.operator
    assert (await chain.profile(PROFILE.model_id, 1)).profile == PROFILE
    assert (await chain.model(PROFILE.model_id)).repo_id == bundled_model().name
    key = await chain.service_key(operator.address)
    assert key.is_active and key.service_address == operator.service_key.address != operator.address
    assert (await chain.cortex_node(operator.address)).current_service_pubkey == key.service_pubkey
    assert (await chain.bond(operator.address)).status == "ACTIVE"
    assert (await chain.model_support(operator.address, PROFILE.model_id)).declared_support
    assert (await chain.model_capability(operator.address, PROFILE.model_id)).verification_capability
    assert await chain.balance(key.service_address, (await chain.hub_params()).business_denom) == PLENTY
    assert (await chain.task_params()).commit_window_blocks == 20
    assert await chain.builder_set() == tuple(builder.address for builder in net.builders)
    assert (await chain.service_key(net.builders[0].address, Participant.BUILDER)).is_active
    stranger = SigningKey().address
    assert [await query(stranger) for query in (chain.service_key, chain.bond, chain.account)] == [None] * 3


async def test_a_round_by_transactions_from_selection_to_its_terminal_summary(net, node, task, duty):
    chain, me, task_id = node.chain, node.operator.address, task.facts.task_id
    assert await chain.task_facts(task_id, 1) == task.facts
    assert (await chain.service_key(task.facts.worker_address)).service_pubkey == task.worker_public_key
    assert [row.task_id for row in await chain.active_tasks(me)] == [task_id]
    assert await chain.task_builders(task_id) == duty.builders
    ballot = Ballot(duty, node.operator)
    await node.sender.commit(ballot.commit())
    assert await chain.commit(task_id, 1, me) is None
    assert (await chain.task(task_id)).verifiers(1).reveal_deadline_height == 0
    net.step()
    state = await chain.task(task_id)
    assert state.active.core.verification_status == "REVEALING"
    assert state.verifiers(1).reveal_deadline_height == net.height + 10
    assert state.active.round_summary.max_closed_round == 0
    await node.sender.reveal(ballot.reveal())
    assert (await chain.verification_round(task_id, 1)).closed_height is None
    net.step()

    commit, reveal = await chain.commit(task_id, 1, me), await chain.result_receipt(task_id, 1, me)
    scope = task.facts.verifier_scope(me)
    assert result_commitment(scope, reveal.verifier_value_root, reveal.salt) == commit.commit_hash
    assert reveal.result_receipt_signing_digest == ballot.reveal().signing_digest()
    closed = await chain.verification_round(task_id, 1)
    assert (closed.verdict, closed.closed_height, closed.generated_token_count) == ("PASS", net.height, 40)
    assert await chain.active_tasks(me) == []
    row = net.ledger.duty(task_id, me)
    assert (row.commit_height, row.reveal_height) == (net.height - 1, net.height)
    assert row.commit_routes == {"simulate", "transaction"} and row.selected_at <= row.first_commit_at
    assert not net.ledger.troubles

    net.step(20)
    core = (await chain.task(task_id)).active.core
    assert (core.task_phase, core.finality_status, core.task_finality_height) == (
        "SETTLED",
        "FINAL",
        net.height,
    )
    net.step(30)
    assert (await chain.task(task_id)).terminal.verdict == "PASS"
    assert await chain.commit(task_id, 1, me) is None
    assert await chain.service_key(task.facts.worker_address) is None
    assert not net.ledger.duties and net.ledger.totals[me].revealed == 1


def shape(value):
    if isinstance(value, dict):
        return {name: shape(item) for name, item in value.items()}
    if isinstance(value, list):
        return [shape(value[0])]
    if isinstance(value, str):
        return "hash" if re.fullmatch("(0x)?[0-9a-f]{64}", value) else "u64" if value.isdecimal() else "text"
    return type(value).__name__


async def test_json_is_spelt_as_in_upstreams_samples(http, node, duty):
    samples = {sample["name"]: sample["json"] for sample in vectors("transport")["rest_samples"]}
    ours = (await http.get(f"/TrueOpen/hub/v1/cortex_node/{node.operator.address}")).json()
    assert shape(ours) == shape(samples["cortex_node_populated"])
    assert b64decode(ours["node"]["current_service_pubkey"]) == node.operator.service_key.public_key
    active = (await http.get(f"/TrueOpen/task/v1/task/0x{duty.facts.task_id.hex()}")).json()["task"]["active"]
    zero = samples["task_active_zero"]["task"]["active"]
    assert active.keys() == zero.keys() and active["round2_verifier_assignment"] is None
    expected = shape(zero["core"]) | {"order_value": {"atomic_units": "u64"}}
    assert {name: shape(active["core"][name]) for name in expected} == expected
    assignment = shape(active["round1_verifier_assignment"])
    assert assignment.items() <= shape(samples["round1_verifier_assignment_populated"]).items()


async def test_bad_requests_get_the_gateways_errors(http):
    for path, status, code in (
        ("/TrueOpen/task/v1/task/0x" + "AB" * 32, 400, 3),
        ("/TrueOpen/task/v1/task/" + "ab" * 32, 400, 3),
        ("/TrueOpen/task/v1/task/0x" + "ab" * 32, 404, 5),
        ("/TrueOpen/hub/v1/service_bond/nobody", 400, 3),
        ("/trueopen/task/v1/params", 501, 12),
    ):
        response = await http.get(path)
        assert (response.status_code, response.json()["code"]) == (status, code)
    for body in (b"", b"[]", b'{"tx_bytes": "!"}', b'{"tx_bytes": ""}', b" " * (2 << 20)):
        assert (await http.post("/cosmos/tx/v1beta1/txs", content=body)).json()["code"] == 3
    junk = {"tx_bytes": "/////w==", "mode": "BROADCAST_MODE_SYNC"}
    assert (await http.post("/cosmos/tx/v1beta1/txs", json=junk)).json()["tx_response"]["code"] == 2


async def test_a_window_is_a_failed_precondition_until_it_is_drawn(net, node, task):
    net.chain.record(task.facts)()
    with pytest.raises(NotYet):
        await node.chain.window(task.facts.task_id, 1)
    net.step()
    window = await node.chain.window(task.facts.task_id, 1)
    assert window.seat(node.operator.address) and window.builder_proposal_close_height == net.height + 10


async def test_long_lists_come_in_pages(net, node):
    ids = {net.submit(modelless_task(tokens=1), [node.operator.address]) for _ in range(101)}
    net.step()
    assert sorted(row.task_id for row in await node.chain.active_tasks(node.operator.address)) == sorted(ids)


def signed(net, key, message, **changes):
    account = net.chain.hub.accounts.get(key.address)
    options = {"chain_id": net.chain_id, "account_number": account.number if account else 0, "sequence": 0}
    options |= {"gas": 200_000, "fee": 200_000, "denom": "uusdc"}
    return transactions.sign_transaction(key, [transactions.pack(message)], **options | changes)


async def test_the_mempool_checks_signature_sequence_fee_and_timeout(net, http, node, duty):
    async def code_of(data):
        body = {"tx_bytes": b64encode(data).decode(), "mode": "BROADCAST_MODE_SYNC"}
        return (await http.post("/cosmos/tx/v1beta1/txs", json=body)).json()["tx_response"]["code"]

    key, stranger = node.operator.service_key, SigningKey()
    message = transactions.commit_message(Ballot(duty, node.operator).commit(), key.address)
    for changes, code in (
        ({"chain_id": "another"}, 4),
        ({"account_number": 99}, 4),
        ({"fee": PLENTY + 1}, 5),
        ({"fee": 999}, 13),
        ({"denom": "utrueopen"}, 13),
        ({"timeout_height": net.height - 1}, 30),
        ({"sequence": 1}, 32),
        ({}, 0),
        ({}, 19),
        ({"gas": 199_000}, 32),
        ({"sequence": 1}, 0),
    ):
        assert await code_of(signed(net, key, message, **changes)) == code, changes
    assert (await node.chain.broadcast(signed(net, node.operator.operator_key, message))).code == 8
    message.submitter_address = stranger.address
    assert (await node.chain.broadcast(signed(net, stranger, message))).code == 9
    assert (await node.chain.account(key.address)).sequence == 0
    net.step()
    assert (await node.chain.account(key.address)).sequence == 2
    assert await node.chain.balance(key.address, "uusdc") == PLENTY - 400_000


@pytest.mark.parametrize(
    ("by_operator", "changes", "log", "charged"),
    [
        (False, {"gas": 1000}, "out of gas", True),
        (False, {"timeout_height": 2}, "timeout height", False),
        (True, {}, "service address", True),
    ],
)
async def test_a_transaction_that_the_mempool_took_can_fail_in_its_block(
    net, node, duty, by_operator, changes, log, charged
):
    key = node.operator.operator_key if by_operator else node.operator.service_key
    data = signed(
        net, key, transactions.commit_message(Ballot(duty, node.operator).commit(), key.address), **changes
    )
    assert (await node.chain.broadcast(data)).is_accepted
    assert await node.chain.transaction(digest(data)) is None
    net.step()
    assert log in (await node.chain.transaction(digest(data))).raw_log
    assert (await node.chain.balance(key.address, "uusdc") < PLENTY) == charged
    assert node.operator.address not in duty.commits


async def test_the_ledger_sees_conflicts_and_early_salts_even_in_a_refused_simulation(net, node, duty):
    me, ballot = node.operator.address, Ballot(duty, node.operator)
    with pytest.raises(TransactionRejected, match="not accepting verifier results"):
        await node.sender.reveal(ballot.reveal())
    await node.sender.commit(ballot.commit())
    net.step()
    with pytest.raises(TransactionRejected, match="conflicting"):
        await node.sender.commit(Ballot(duty, node.operator).commit())
    (row,) = net.ledger.troubles
    assert (row.early_salts, row.conflicts) == ({"simulate"}, {"commit by simulate"})
    assert (net.ledger.totals[me].early_salts, net.ledger.totals[me].conflicting) == (1, 1)


async def test_a_report_that_a_peer_confirms_excuses_the_node(net, node, task):
    me = node.operator.address
    task_id = net.submit(
        task, [me, net.add_peer(Script("report")).address, net.add_peer(Script("silent")).address]
    )
    net.step()
    await node.sender.report(task_id, 1, b"\x07", net.height + 20)
    net.step(20)
    assert [row.unavailable_task_builder_bitmap for row in await node.chain.reports(task_id, 1)] == [
        b"\x07"
    ] * 2
    assert (await node.chain.verification_round(task_id, 1)).verdict == "VERIFY_UNAVAILABLE"
    assert (net.ledger.totals[me].reported, net.ledger.totals[me].faults) == (1, 0)


async def test_a_commit_simulated_as_second_can_run_out_of_gas_as_third(net, node, task):
    task_id = net.submit(task, [node.operator.address, net.add_peer().address, net.add_peer().address])
    net.step()
    key, ballot = node.operator.service_key, Ballot(net.chain.round(task_id, 1), node.operator)
    message = transactions.commit_message(ballot.commit(), key.address)
    data = signed(net, key, message, gas=await node.chain.simulate(signed(net, key, message)) + 100)
    await node.chain.broadcast(data)
    net.step()
    assert (await node.chain.transaction(digest(data))).code == 11


async def test_round_2_shows_beside_round_1_and_can_break_the_list_of_duties(net, node, task):
    me, peers = node.operator.address, [net.add_peer().address for _ in range(5)]
    task_id = net.submit(task, peers[:3])
    net.step(3)
    net.challenge(task_id, [me, *peers[3:]])
    net.step()
    state = await node.chain.task(task_id)
    assert (state.active.core.task_phase, state.active.core.verification_status) == (
        "REVEALING",
        "VERIFIER_ASSIGNED",
    )
    assert state.verifiers(2).operators[0] == me and state.active.round_summary.open_round_count == 1
    assert len(await node.chain.active_tasks(me)) == 1
    net.faults.round_2_breaks_active_tasks = True
    with pytest.raises(Unavailable):
        await node.chain.active_tasks(me)
    net.step(50)
    assert (
        (await net.closed(task_id, 2)).verdict
        == (await node.chain.verification_round(task_id, 2)).verdict
        == "PASS"
    )


async def test_a_jail_shows_until_it_is_pardoned_and_peers_are_never_jailed(net, node, task):
    me, peer = node.operator.address, net.add_peer(Script("silent")).address
    net.submit(task, [me, peer])
    net.step(22)
    bond, support = await node.chain.bond(me), await node.chain.model_support(me, PROFILE.model_id)
    assert (bond.status, bond.jail_count, support.declared_support) == ("JAILED", 1, True)
    assert (net.ledger.totals[peer].missed, (await node.chain.bond(peer)).jail_count) == (1, 0)
    net.pardon(me)
    assert (await node.chain.bond(me)).status == "ACTIVE"


async def test_either_endpoint_serves_while_the_other_is_down(net, node):
    for down in ({0}, {1}):
        net.faults.endpoints_down = down
        assert (await node.chain.latest_block()).height == 1
    net.faults.endpoints_down = {0, 1}
    with pytest.raises(Unavailable):
        await node.chain.latest_block()
    net.heal()
    assert (await node.chain.block(1)).chain_id == net.chain_id


async def test_blocks_come_on_a_timer_unless_the_chain_is_stalled(tmp_path, task):
    async with Devnet(tmp_path, Params(block_seconds=0.001)) as net:
        net.add_profile(bundled_model())
        for _ in range(3):
            net.add_peer()
        net.faults.stalled, height = True, net.height
        task_id = net.submit(task)
        await asyncio.sleep(0.05)
        assert net.height == height
        net.heal()
        assert (await net.closed(task_id)).verdict == "PASS"
        await net.blocks(2)
        with pytest.raises(Refused, match="already"):
            net.submit(task)
        with pytest.raises(Refused, match="another"):
            net.submit(modelless_task(chain_id="another"))
