"""Queries against the devnet's chain and TrueOpen's samples; failover against scripted endpoints."""

import asyncio
import json
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.network import made_up_task, model, until
from support.shared import vectors
from verifier.errors import BadInput, Unavailable
from verifier.network.chain import rest, views
from verifier.network.chain.client import Chain
from verifier.network.errors import Malformed, NotYet
from verifier.network.identity import Participant
from verifier.protocol.records import Record

pytestmark = pytest.mark.anyio
SAMPLES = {sample["name"]: sample["json"] for sample in vectors("transport")["rest_samples"]}
TASK_ID = bytes(32)


def test_upstream_samples_are_read():
    def read(name, kind, *keys):
        return rest.parse(json.dumps(SAMPLES[name]).encode(), kind, *keys)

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
    assert (await chain.task_stage(task_id)).task_phase == "COMMITTING"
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
    node.net.chain.accept_receipt(task.facts)()
    with pytest.raises(NotYet):
        await node.chain.window(task.facts.task_id, 1)


class Endpoints:
    """Each host answers from its own height. A Response or an exception takes the place of its answers."""

    def __init__(self, **heights):
        self.heights, self.chain_ids, self.instead, self.queried = heights, {}, {}, []
        urls = [f"https://{name}.invalid/secret" for name in heights]
        self.chain = Chain(urls, "ours", timeout=60, transport=httpx.MockTransport(self.answer))

    async def answer(self, request):
        name = request.url.host.partition(".")[0]
        height, instead = str(self.heights[name]), self.instead.get(name)
        if instead == "silence":
            await asyncio.Event().wait()
        if isinstance(instead, Exception):
            raise instead
        if request.url.path.endswith("/latest"):
            header = {"chain_id": self.chain_ids.get(name, "ours"), "time": "2027-01-01T00:00:00.123456789Z"}
            return httpx.Response(200, json={"block": {"header": header | {"height": height}}})
        self.queried.append(name)
        headers = {"grpc-metadata-x-cosmos-block-height": height}
        return instead(request) if instead else httpx.Response(200, json={"task": {}}, headers=headers)


async def endless():
    while True:
        yield bytes(1 << 20)


@pytest.mark.parametrize(
    "fault",
    [
        "silence",
        httpx.ConnectError("refused"),
        lambda _: httpx.Response(404, text="<html>a proxy's page</html>"),
        lambda _: httpx.Response(503, json={"code": 14, "message": "catching up"}),
        lambda _: httpx.Response(200, json={"task": {"active": 1}}),
        lambda _: httpx.Response(200, content=endless()),
    ],
)
async def test_failing_endpoint_is_passed_over_and_not_asked_first_again(fault):
    endpoints = Endpoints(first=5, second=5)
    endpoints.instead["first"] = fault
    assert await endpoints.chain.task(TASK_ID) == views.Task()
    endpoints.queried.clear()
    await endpoints.chain.task(TASK_ID)
    assert endpoints.queried == ["second"]


async def test_endpoint_of_another_chain_is_never_queried():
    endpoints = Endpoints(first=900, second=5)
    endpoints.chain_ids["first"] = "theirs"
    await endpoints.chain.task(TASK_ID)
    assert (endpoints.queried, (await endpoints.chain.latest_block()).height) == (["second"], 5)


async def test_answers_never_go_back_in_time():
    endpoints = Endpoints(first=50, second=49)
    await endpoints.chain.task(TASK_ID)
    endpoints.instead["first"] = httpx.ConnectError("refused")
    with pytest.raises(Unavailable, match=r"second\.invalid: it lags at height 49") as caught:
        await endpoints.chain.task(TASK_ID)
    assert "secret" not in str(caught.value)
    endpoints.heights["second"] = 50
    assert await endpoints.chain.task(TASK_ID)


async def test_stuck_endpoint_that_still_answers_is_left(monkeypatch):
    monkeypatch.setattr(rest, "SURVEY_SECONDS", 0)
    endpoints = Endpoints(first=50, second=60)
    polls = [asyncio.create_task(endpoints.chain.latest_block())]

    def has_moved_on():
        if polls[-1].done() and polls[-1].result().height == 50:
            polls.append(asyncio.create_task(endpoints.chain.latest_block()))
        return polls[-1].done()

    await until(has_moved_on)
    await endpoints.chain.task(TASK_ID)
    assert (polls[-1].result().height, endpoints.queried) == (60, ["second"])


async def test_pages_are_followed_but_not_for_ever():
    row = {
        "task_id": "11" * 32,
        "task_phase": "TASK_PHASE_COMMITTING",
        "model_id": "22" * 32,
        "profile_version": 1,
    }
    following = {None: "a+/=", "a+/=": ""}
    endpoints = Endpoints(only=5)
    endpoints.instead["only"] = lambda request: httpx.Response(
        200,
        json={
            "tasks": [row],
            "page": {"next_page_token": following[request.url.params.get("page.page_token")]},
        },
    )
    assert len(await endpoints.chain.active_tasks("us")) == 2
    following["a+/="] = "a+/="
    with pytest.raises(Malformed, match="goes on"):
        await endpoints.chain.active_tasks("us")


@pytest.mark.parametrize(
    "urls", [[], ["localhost:1317"], ["https://"], ["http://a.invalid:99999"], ["http://\n"]]
)
def test_bad_endpoint_is_bad_input(urls):
    with pytest.raises(BadInput):
        Chain(urls)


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
                assert isinstance(rest.parse(body, kind), kind)


def test_deep_nesting_is_refused():
    with pytest.raises(Malformed):
        rest.parse(b'{"unknown":' + b"[" * 1_000_000, views.Task)


def test_queries_need_no_heavy_import():
    heavy = {"torch", "google.protobuf"}
    script = f"import sys, verifier.network.chain.client; print({heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"
