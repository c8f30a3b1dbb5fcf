"""Queries against the devnet's chain and TrueOpen's samples."""

import json
import subprocess
import sys
from base64 import b64encode
from contextlib import suppress

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.network import made_up_task, model
from support.shared import vectors
from verifier.errors import Unavailable
from verifier.network.chain import views
from verifier.network.chain.client import Chain
from verifier.network.chain.compatibility import parse_views, recent_task, wire_of
from verifier.network.chain.endpoint import parse
from verifier.network.chain.sender import Sender
from verifier.network.chain.transactions import SupportConfirmation
from verifier.network.errors import Malformed, NotYet
from verifier.network.identity import Participant
from verifier.protocol.records import Record
from verifier.protocol.signatures import SigningKey

pytestmark = pytest.mark.anyio
TASK_ID = bytes(32)


def test_upstream_samples_are_read():
    samples = {sample["name"]: sample["json"] for sample in vectors("transport")["rest_samples"]}

    def read(name, kind, *keys):
        return parse(json.dumps(samples[name]).encode(), kind, *keys)

    node = read("cortex_node_populated", views.CortexNode, "node")
    assert (node.current_service_pubkey, node.service_key_status) == (b"\xab" * 32, "ACTIVE")
    task = read("task_active_zero", views.Task, "task")
    assert (task.active.core.order_sequence, task.active.core.order_value, task.verifiers(1)) == (0, 0, None)
    assignment = read("round1_verifier_assignment_populated", views.VerifierAssignment)
    assert (assignment.operators, assignment.commit_deadline_height) == (("s",), 1)


async def test_task_queries_match_the_chain(node):
    task, _ = await node.select()
    chain, task_id, operator = node.chain, task.facts.task_id, node.operator.address
    assert await chain.task_facts(task_id, 1) == task.facts
    assert (await chain.task(task_id)).verifiers(1).operators[2] == operator
    assert (await chain.task(task_id)).active.core.task_phase == "COMMITTING"
    assert await chain.task_builders(task_id) == tuple(node.addresses)
    assert (await chain.window(task_id, 1)).seat(operator).operator_address == operator
    assert [row.task_id for row in await chain.active_tasks(operator)] == [task_id]
    assert (await chain.verification_round(task_id, 1)).closed_height is None
    assert await chain.commit(task_id, 1, operator) is None
    assert await chain.reports(task_id, 1) == []
    assert await chain.task(TASK_ID) is None
    with pytest.raises(Unavailable, match="no Task"):
        await chain.task_facts(TASK_ID, 1)


async def test_hub_queries_match_the_chain(node):
    chain, operator, key, profile = node.chain, node.operator.address, node.identity.key, model().profile
    await node.step(2)
    state = await chain.profile(profile.model_id, profile.profile_version)
    assert (state.profile, state.is_open) == (profile, True)
    assert (await chain.model(profile.model_id)).repo_id == model().name
    assert (await chain.model_support(operator, profile.model_id)).declared_support
    assert (await chain.model_capability(operator, profile.model_id)).verification_capability
    assert (await chain.service_key(operator)).service_pubkey == key.public_key
    assert (await chain.service_key(node.addresses[0], Participant.BUILDER)).is_active
    assert (await chain.cortex_node(operator)).current_service_address == key.address
    assert (await chain.bond(operator)).jail_count == 0
    assert set(await chain.builder_set()) == set(node.addresses)
    assert (await chain.task_params()).commit_window_blocks == node.net.params.commit_window_blocks
    denom = (await chain.hub_params()).business_denom
    assert await chain.balance(key.address, denom) == node.net.chain.hub.accounts[key.address].balance
    assert (await chain.block(node.net.height - 1)).time <= (await chain.latest_block()).time


async def test_window_that_is_not_drawn_is_not_yet(node):
    task = made_up_task()
    node.net.submit(task)
    await node.step()
    with pytest.raises(NotYet):
        await node.chain.window(task.facts.task_id, 1)


async def test_frozen_parameters_outlast_a_change_and_fall_back_where_they_are_not_served(node):
    task, _ = await node.select()
    task_id, frozen = task.facts.task_id, node.net.params.commit_window_blocks
    node.net.set_params(commit_window_blocks=frozen + 7)
    assert (await node.chain.task_params(task_id)).commit_window_blocks == frozen
    for endpoint in node.net.endpoints:
        endpoint.lacks_frozen_params = True
    assert (await node.chain.task_params(task_id)).commit_window_blocks == frozen + 7


async def test_duty_reserves_its_liability_until_settlement_pays_it(node):
    (task, ballot), chain, operator = await node.select(), node.chain, node.operator.address
    task_id, sender, hub = task.facts.task_id, Sender(chain, node.identity.key), await chain.hub_params()
    bond, core = await chain.bond(operator), (await chain.task(task_id)).active.core
    assert bond.reserved_liability == hub.liability(core.order_value, bond.in_effect(0))
    await sender.commit(ballot.commit())
    await node.step()
    await sender.reveal(ballot.reveal())
    await node.step()
    assert ((await chain.task(task_id)).settled_height, await chain.settlement(task_id)) == (None, None)

    await node.step(node.net.params.challenge_open_window_blocks + 5)
    settlement, slot = await chain.settlement(task_id), (await chain.budget(task_id)).slot(12, 3)
    assert (settlement.paid(operator), await chain.earnings(operator)) == (slot, slot) == (12, 12)
    assert settlement.paid(task.facts.worker_address) == 0
    assert (await chain.task(task_id)).settled_height == settlement.settlement_height
    assert (await chain.bond(operator)).free(0) == bond.in_effect(0)
    assert (await chain.model_support(operator, model().profile.model_id)).is_renewable


async def test_key_is_chosen_by_nonce_across_a_rotation_and_a_revocation(node):
    operator, old, new = node.operator.address, node.identity.key.public_key, SigningKey().public_key

    async def keys():
        binding = await node.chain.service_key(operator)
        return [binding.public_key_for(nonce) for nonce in range(4)]

    node.net.rotate(operator, new, at=node.net.height + 2)
    pending = (await node.chain.service_key(operator)).pending_rotation
    assert (pending.new_service_pubkey, pending.next_service_authorization_nonce) == (new, 2)
    assert await keys() == [None, old, None, None]
    await node.step(2)
    assert await keys() == [None, old, new, None]
    node.net.revoke(operator)
    assert await keys() == [None] * 4


async def test_recent_task_is_found_and_read_through_every_view(node):
    assert await recent_task(node.chain) is None
    await node.step(node.net.params.epoch_length_blocks)
    task, _ = await node.select()
    assert await recent_task(node.chain) == task.facts.task_id
    views_read = await parse_views(node.chain, task.facts.task_id)
    assert views_read == ["state", "parameters", "Builders", "receipt", "window", "round", "commit"]


def rewritten(node, change):
    """A client of the devnet, whose answers pass through `change(path, document)`."""

    async def answer(request):
        async with httpx.AsyncClient(trust_env=False, verify=False) as client:
            response = await client.get(request.url)
        document = response.json()
        status = change(request.url.path, document) or response.status_code
        return httpx.Response(status, json=document)

    return Chain(node.net.chain_urls[:1], timeout=60, transport=httpx.MockTransport(answer))


@pytest.mark.parametrize(
    ("change", "age"),
    [
        (lambda params: params.update(a_later_group={}), "same"),
        (lambda params: params.pop("dispatch"), "older"),
        (lambda params: params.update(schema_version=2), "newer"),
        (lambda params: params["deadlines"].pop("commit_window_blocks"), "newer"),
    ],
)
async def test_wire_is_told_by_the_parameters(node, change, age):
    def rewrite(path, document):
        if path == "/TrueOpen/task/v1/params":
            change(document["params"])

    async with rewritten(node, rewrite) as chain:
        assert (await wire_of(chain)).age == age


async def test_task_from_a_past_transaction_names_the_view_that_differs(node):
    task, _ = await node.select()

    def rewrite(path, document):
        if path.endswith("/active_tasks"):
            document["tasks"] = []
        if "/verifier_window/" in path:
            del document["window"]["handraise_close_height"]
        if path.endswith("/txs"):
            receipt = {"task_id": b64encode(task.facts.task_id).decode()}
            document["txs"] = [{"body": {"messages": [{"receipt": receipt}]}}]
            return 200
        return None

    async with rewritten(node, rewrite) as chain:
        assert await recent_task(chain) == task.facts.task_id
        with pytest.raises(Malformed, match=r"the window of Task .*handraise_close_height"):
            await parse_views(chain, task.facts.task_id)


def test_support_confirmation_matches_upstream():
    cases = {case["name"]: case for case in vectors("phase1")["cases"]}
    confirmation = SupportConfirmation(**cases["support_confirmation"]["inputs"])
    assert confirmation.signing_digest().hex() == cases["support_confirmation"]["expected"]


VIEWS = [kind for kind in vars(views).values() if isinstance(kind, type) and issubclass(kind, Record)]
leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
spellings = st.sampled_from(["1", "ab" * 32, "q6s=", "EVIDENCE_KIND_WORKER_VALUE_OPENING", "9" * 5000])
keys = st.sampled_from(
    sorted({name for kind in VIEWS for name in kind.model_fields} | {"atomic_units", "window"})
)
values = st.recursive(
    leaves | spellings,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)


@given(st.data(), st.sampled_from(VIEWS), st.binary(max_size=3))
def test_any_json_gives_a_view_or_our_own_error(data, kind, noise):
    pool = data.draw(st.lists(values, min_size=1, max_size=4))
    for turn in range(len(pool)):
        document = {name: pool[(place + turn) % len(pool)] for place, name in enumerate(kind.model_fields)}
        for body in (json.dumps(document).encode() + ending for ending in (b"", noise)):
            with suppress(Malformed):
                assert isinstance(parse(body, kind), kind)


def test_deep_nesting_is_refused():
    with pytest.raises(Malformed):
        parse(b'{"unknown":' + b"[" * 1_000_000, views.Task)


def test_queries_need_no_heavy_import():
    heavy = {"torch", "google.protobuf"}
    script = f"import sys, verifier.network.chain.client; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
