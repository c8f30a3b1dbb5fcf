"""Each command of `verifier operator` against the devnet: what it refuses, what it says, what it does."""

import asyncio
import json
from decimal import Decimal

import pytest
from typer.testing import CliRunner

from support.network import made_up_task, model
from verifier.cli import transact
from verifier.cli.app import app
from verifier.devnet.chain.duties import accept_message
from verifier.errors import BadInput, Unavailable
from verifier.network import keystore
from verifier.network.chain import compatibility
from verifier.network.chain.client import Chain
from verifier.network.errors import TransactionRejected
from verifier.network.keystore import RotationProof, save_key
from verifier.protocol.signatures import SigningKey
from verifier.stored import read_document

pytestmark = pytest.mark.anyio
USDC = 1_000_000


class Terminal:
    """Commands run in a thread, while this loop makes a block for each transaction."""

    def __init__(self, node, folder):
        self.net, self.folder, self.said = node.net, folder, ""

    def keep(self, name, key=None):
        key = key or SigningKey()
        (self.folder / name).unlink(missing_ok=True)
        save_key(self.folder / name, key, "word")
        return key

    async def run(self, command, stdin=None, *, ticking=False):
        invoke = asyncio.to_thread(CliRunner().invoke, app, command, stdin, catch_exceptions=False)
        done = asyncio.ensure_future(invoke)
        while not (await asyncio.wait([done], timeout=0.002))[0]:
            if ticking or self.net.chain._mempool:
                self.net.step()
        assert done.result().exit_code == 0, done.result().output
        self.said = done.result().output
        return done.result().stdout

    async def __call__(self, command, stdin="y\n", key="operator.json", **options):
        command = f"operator {command} --key {key} --chain {self.net.chain_urls[0]} --json"
        return json.loads(await self.run(command, stdin, **options))

    async def refuses(self, command, reason, **options):
        sent = len(self.net.transactions.included)
        with pytest.raises(BadInput, match=reason):
            await self(command, **options)
        assert len(self.net.transactions.included) == sent

    async def prove(self, name, operator, options="", chain_id=None):
        (self.folder / "proof").unlink(missing_ok=True)
        chain_id = chain_id or self.net.chain_id
        await self.run(f"keys prove {name} --operator {operator} --chain-id {chain_id} --out proof {options}")


@pytest.fixture
def operate(node, tmp_path, monkeypatch):
    """With the key of the node's operator, which is registered and declared."""
    monkeypatch.setattr(keystore, "SCRYPT_COST", 16)
    monkeypatch.setattr(transact, "POLL_SECONDS", 0.002)
    monkeypatch.setenv(keystore.PASSWORD_VARIABLE, "word")
    monkeypatch.chdir(tmp_path)
    terminal = Terminal(node, tmp_path)
    terminal.keep("operator.json", node.operator.operator_key)
    return terminal


async def served(node):
    """A Task whose round 1 has just passed, with the node as a Verifier."""
    task, ballot = await node.select()
    for message in (ballot.commit, ballot.reveal):
        node.net.chain.send(lambda message=message: accept_message(node.net.chain, message()))
        await node.step()
    return task.facts.task_id


async def settle(node):
    await node.step(node.net.params.challenge_open_window_blocks + 30)


async def test_newcomer_registers_waits_and_declares_without_the_service_key(
    node, operate, tmp_path, monkeypatch
):
    operator, service = operate.keep("operator.json"), operate.keep("service.json")
    model_id, register = model().profile.model_id, "register --proof proof --amount"
    node.net.fund(operator.address, 5 * USDC)
    await operate.prove("service.json", service.address)
    await operate.refuses(f"{register} {USDC}", "the proof is for the operator")
    await operate.prove("service.json", operator.address, chain_id="another")
    await operate.refuses(f"{register} {USDC}", "the proof is for the chain another")
    await operate.prove("service.json", operator.address.upper())
    (tmp_path / "service.json").unlink()
    for answer in ("n\n", None):
        await operate.refuses(f"{register} {USDC}", "not confirmed", stdin=answer)
    await operate.refuses(f"{register} 5", "at least 1,000,000")
    await operate.refuses(f"{register} {9 * USDC}", "holds 5,000,000")
    await operate.refuses(f"{register} {5 * USDC}", "with the fee this takes 5,00")
    await operate.refuses(f"declare {model_id.hex()}", "no bond")
    with monkeypatch.context() as patch:
        patch.setattr(compatibility, "HUB_SCHEMA", 0)
        await operate.refuses(f"{register} {USDC}", "whose wire is newer")
    assert (await operate(f"{register} {USDC} --dry-run"))["transaction"] is None
    assert "register" in (await operate("status"))["advice"][0]

    registered = await operate(f"{register} {USDC}", "Y\n")
    assert (registered["service_address"], registered["effective_height"]) == (service.address, 120)
    assert "in effect from height 120" in operate.said
    await operate.refuses(f"{register} {USDC}", "already registered")
    await operate("top-up --amount 7 --yes", None)
    status = await operate("status")
    assert (status["bond"]["in_effect"], status["bond"]["pending"]) == (0, USDC + 7)
    assert "--wait" in status["advice"][-1]
    assert "top-up" not in str(status["advice"])

    await operate.refuses(f"declare {model_id.hex()}", "not in effect until height 120")
    await operate.refuses("declare nobody/nothing", f"{model().name} is {model_id.hex()}")
    assert (await operate(f"declare {model().name.upper()} --wait", ticking=True))["height"] > 120
    able = await node.chain.model_capability(operator.address, model_id)
    assert (able.verification_capability, able.inference_capability) == (True, False)
    assert (await operate(f"declare 0x{model_id.hex()}"))["transaction"] is None


async def test_send_funds_the_node_and_sweeps_an_old_account(node, operate):
    stranger, service = operate.keep("stranger.json"), node.identity.key.address
    before = await node.chain.balance(service, "uusdc")
    assert (await operate("send service --amount 5"))["recipient"] == service
    assert await node.chain.balance(service, "uusdc") == before + 5
    await operate(f"send {stranger.address} --amount {USDC}")
    assert "never seen that address" in operate.said
    swept = await operate(f"send {node.operator.address} --all", key="stranger.json")
    assert (
        0
        <= USDC - swept["amount"] - swept["fee"]
        == await node.chain.balance(stranger.address, "uusdc")
        < 200
    )

    await operate.refuses(f"send {stranger.address} --all", "too little left")
    await operate.refuses(f"send {stranger.address[:-6]}qqqqqq --amount 5", "the recipient")
    await operate.refuses(f"send {node.operator.address} --amount 5", "own address")
    await operate.refuses("send service", "either --amount or --all")
    node.net.endpoints[0].minimum_gas_price = Decimal(2)
    await operate.refuses("send service --amount 5", "asks 2 uusdc for each gas")
    assert (await operate("send service --amount 5 --gas-price 2"))["fee"] >= 400_000


@pytest.mark.parametrize(
    "error", [Unavailable("no answer in time"), TransactionRejected("another refused it")]
)
async def test_payment_whose_answer_was_lost_warns_against_a_second(node, operate, monkeypatch, error):
    async def lose_the_answer(chain, encoded):
        await broadcast(chain, encoded)
        raise error

    broadcast = Chain.broadcast
    monkeypatch.setattr(Chain, "broadcast", lose_the_answer)
    with pytest.raises(type(error), match="may still have arrived"):
        await operate("send service --amount 5")


async def test_earnings_are_seen_and_claimed_when_worth_the_fee(node, operate):
    assert (await operate("claim"))["transaction"] is None
    await served(node)
    status = await operate("status")
    assert (status["earnings"], status["unsettled_duties"]) == (0, 1)
    assert (
        status["bond"]["reserved"] + status["bond"]["free"]
        == status["bond"]["in_effect"]
        > status["bond"]["free"]
    )
    await settle(node)
    before = await operate("status")
    await operate.refuses("claim", "would eat it all")
    claimed, after = await operate("claim --force"), await operate("status")
    assert claimed["amount"] == before["earnings"] == 12
    assert (after["earnings"], after["balance"]) == (0, before["balance"] + 12 - claimed["fee"])
    assert after["fees_paid"] == {"operator": claimed["fee"], "service": 0, "is_complete": True}


async def test_status_needs_no_key_and_says_what_clears_a_jailing(node, operate, tmp_path):
    await node.select()
    await settle(node)
    settings = f'operator = "{node.operator.address}"\n[chain]\nid = "{node.net.chain_id}"\n'
    profile = f'[[profiles]]\nmodel_id = "{model().profile.model_id.hex()}"\nversion = 1\n'
    with pytest.raises(BadInput, match="--chain"):
        await operate.run("operator status")
    (tmp_path / "verifier.toml").write_text(
        f"{settings}endpoints = {json.dumps(node.net.chain_urls)}\n{profile}"
    )
    text = await operate.run("operator status")
    assert "1 jailing; 3 are a ban. Only 1 duty with no fault can clear it" in text
    assert f"{model().name} until height" in text


async def test_operator_is_told_that_a_ban_locks_the_bond_before_it_and_after(node, operate, monkeypatch):
    async def deleted(*_):
        return None

    matures = (await operate("unbond --amount 5"))["mature_height"]
    for _ in range(2):
        await node.select()
    await settle(node)
    assert "One more jailing is a ban, which locks the whole bond" in str((await operate("status"))["advice"])
    node.net.chain.hub.living_node(node.operator.address).banned = True
    await node.step(max(1, matures - node.net.height))
    for row in ("cortex_node", "service_key"):  # as upstream does once the last duty has settled
        monkeypatch.setattr(Chain, row, deleted)
    [advice] = (await operate("status"))["advice"]
    assert "banned for good" in advice
    for command in ("unbond --all", "withdraw"):
        await operate.refuses(command, "releases none of its bond")


async def test_leaving_waits_for_settlement_and_maturity(node, operate):
    bond = (await node.chain.bond(node.operator.address)).active_bond
    await operate.refuses("withdraw", "nothing is unbonding")
    await operate.refuses(f"unbond --amount {bond // 2}", "half or more")
    assert (await operate(f"unbond --amount {bond // 2} --dry-run"))["warnings"]
    first = await operate(f"unbond --amount {bond // 2 - 1}")
    await operate.refuses("unbond --amount 1", "half or more")
    await operate.refuses("withdraw", f"can be had at height {first['mature_height']}")
    await node.step(first["mature_height"] - node.net.height)

    await served(node)
    await operate.refuses("withdraw", "duty unsettled")
    await operate.refuses("unbond --all", "reserved until its duties settle")
    await settle(node)
    assert "withdraw" in str((await operate("status"))["advice"])
    assert (await operate("withdraw"))["amount"] == first["amount"]
    last = await operate("unbond --all")
    await node.step(last["mature_height"] - node.net.height)
    before, withdrawn = await node.chain.balance(node.operator.address, "uusdc"), await operate("withdraw")
    status = await operate("status")
    assert (first["amount"] + withdrawn["amount"], status["bond"]["status"]) == (bond, "EXITED")
    assert status["balance"] == before + withdrawn["amount"] - withdrawn["fee"]


async def test_unbonding_below_a_declared_models_stake_is_a_trap(node, operate):
    least = (await node.chain.model(model().profile.model_id)).support_min_stake
    operate.keep("operator.json", node.net.add_verifier(bond=least + 5).operator_key)
    await operate.refuses("unbond --amount 6", "too small a bond for")
    await operate("unbond --amount 5")


async def test_rotation_needs_the_right_proof_and_a_funded_account(node, operate, tmp_path):
    operator, new = node.operator.address, operate.keep("next.json")
    await operate.prove("next.json", operator)
    await operate.refuses("rotate-key --proof proof", "keys prove --nonce N")
    await operate.prove("next.json", operator, "--nonce 2")
    await operate.refuses("rotate-key --proof proof", "keys prove --nonce 1")
    await operate.prove("next.json", operator, "--nonce 1")
    assert read_document(RotationProof, tmp_path / "proof").is_valid()
    await operate.refuses("rotate-key --proof proof", f"operator send {new.address}")
    await operate(f"send {new.address} --amount {USDC}")
    height = (await operate("rotate-key --proof proof"))["effective_height"]
    rotation = (await operate("status"))["service"]["rotation"]
    assert rotation == {"address": new.address, "balance": USDC, "effective_height": height}
    await operate.refuses("rotate-key --proof proof", "already pending")
    await operate.refuses("revoke-key", "cancels the pending rotation")
    await node.step(height - node.net.height)
    service = (await operate("status"))["service"]
    assert (service["address"], service["nonce"], service["rotation"]) == (new.address, 2, None)


@pytest.mark.parametrize("verify_round", [1, 2])
async def test_revoking_with_a_duty_open_is_a_trap(node, operate, verify_round):
    if verify_round == 1:
        await node.select()
    else:
        peers = [node.net.add_peer().address for _ in range(5)]
        task_id = node.net.submit(made_up_task(), peers[:3])
        await node.step(5)
        node.net.challenge(task_id, [*peers[3:], node.operator.address])
        node.net.faults.round_2_breaks_active_tasks = True
        await node.step()
    await operate.refuses("revoke-key", "1 open duty.*3 more would ban")
    assert (await operate("revoke-key --force --reason shutdown"))["warnings"]
    assert "rotate-key" in (await operate("status"))["advice"][0]
    assert (await operate("revoke-key"))["transaction"] is None
    await operate.refuses(f"declare {model().name}", "revoked")
    await operate.refuses("send service --amount 5", "revoked")


async def test_challenge_shows_its_deadline_and_cost_and_needs_other_operators(node, operate):
    await operate.refuses("challenge 1234", "64 hex digits")
    await operate.refuses(f"challenge {'12' * 32}", "has no Task")
    task_id = (await served(node)).hex()
    await operate.refuses(f"challenge {task_id}", "Nobody would be selected")
    for _ in range(3):
        node.net.add_peer()
    before = await node.chain.balance(node.operator.address, "uusdc")
    deadline = node.net.height + node.net.params.challenge_open_window_blocks
    opened = await operate(f"challenge {task_id}")
    assert (opened["amount"], opened["deadline_height"]) == (100_000 + 3 * 12, deadline)
    assert all(words in operate.said for words in ("never pays", "cannot catch forged", f"height {deadline}"))
    assert (
        await node.chain.balance(node.operator.address, "uusdc") == before - opened["amount"] - opened["fee"]
    )
    await operate.refuses(f"challenge {task_id}", "challenged already")

    late = (await served(node)).hex()
    await node.step(node.net.params.challenge_open_window_blocks)
    await operate.refuses(f"challenge {late}", "ended at height")
    unfinished, _ = await node.select()
    await operate.refuses(f"challenge {unfinished.facts.task_id.hex()}", "has not closed")
