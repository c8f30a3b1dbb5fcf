"""The ways in which an endpoint misleads, seen with a plain HTTP client."""

from decimal import Decimal

import pytest

from support.devnet import modelless_task
from verifier.devnet.peers import Script

pytestmark = pytest.mark.anyio
LATEST, HEIGHT = "/cosmos/base/tendermint/v1beta1/blocks/latest", "x-cosmos-block-height"


def path_of(task_id):
    return f"/TrueOpen/task/v1/task/0x{task_id.hex()}"


async def test_a_lagging_endpoint_gives_exactly_the_answers_of_that_height(net, http):
    net.set_params(self_rescue_margin_blocks=1, open_verify_builder_proposal_window_blocks=2)
    peers = [net.add_peer(Script("report", commits_after=1, rounds=(1,))).address for _ in range(3)]
    task_id = net.submit(modelless_task(), receipt_delay=1)
    task, hub = path_of(task_id), "/TrueOpen/hub/v1"
    paths = [LATEST, task, f"{hub}/earnings/{peers[0]}", f"{hub}/cortex_node/{peers[0]}"]
    paths += [f"{task}/{rest}" for rest in ("infer_receipt", "verifier_window/1", "settlement")]
    paths += [f"{task}/{rest}/1" for rest in ("verification_round", "data_unavailable_reports")]
    paths += [f"{task}/{rest}/1/{peers[0]}" for rest in ("commit", "result_receipt")]
    paths.append(f"/TrueOpen/task/v1/role/{peers[0]}/DUTY_VERIFIER/active_tasks")

    async def answers():
        return [((response := await http.get(path)).headers[HEIGHT], response.json()) for path in paths]

    truth = {}
    for height in (1, 2, 3, 4, 8, 9, 10, 11, 30, 31):
        net.step(height - net.height)
        truth[height] = await answers()
    assert truth[31][1][1]["task"]["active"]["core"]["task_phase"] == "TASK_PHASE_SETTLED"
    net.step(35)
    assert "terminal" in (await http.get(task)).json()["task"]
    for height, expected in truth.items():
        net.endpoints[0].lag_blocks = net.height - height
        assert await answers() == expected, height


async def test_a_lying_endpoint_adds_to_its_height_and_to_nothing_else(net, http, duty):
    honest = await http.get(path_of(duty.facts.task_id))
    net.endpoints[0].height_offset = 10**6
    lying = await http.get(path_of(duty.facts.task_id))
    assert (lying.json(), lying.headers[HEIGHT]) == (honest.json(), "1000002")
    assert (await http.get(LATEST)).json()["block"]["header"]["height"] == "1000002"
    assert (await http.get(net.chain_urls[1] + LATEST)).headers[HEIGHT] == "2"


async def test_a_forgetful_endpoint_denies_tasks_and_gives_no_height(net, http, duty):
    async def seen():
        response = await http.get(path_of(duty.facts.task_id))
        return response.json().get("code"), HEIGHT in response.headers

    net.endpoints[0].forget_next = 1
    assert [await seen(), await seen()] == [(5, False), (None, True)]
    net.endpoints[0].forgetful = True
    assert [await seen(), await seen()] == [(5, False)] * 2 and (await http.get(LATEST)).is_success
    net.heal()
    assert await seen() == (None, True)


async def test_a_password_is_demanded(net, http):
    endpoint = net.endpoints[0]
    endpoint.password = "sesame"
    assert (
        (await http.get(LATEST)).status_code == (await http.get(LATEST, auth=("a", "b"))).status_code == 401
    )
    assert (await http.get(endpoint.url_with_password + LATEST)).is_success


async def test_each_endpoint_states_its_own_gas_price(net, http):
    net.endpoints[1].minimum_gas_price = Decimal(0)
    configs = [(await http.get(f"{url}/cosmos/base/node/v1beta1/config")).json() for url in net.chain_urls]
    prices = ["0.005000000000000000uusdc", "0.000000000000000000uusdc"]
    assert [config["minimum_gas_price"] for config in configs] == prices


async def test_a_task_serves_its_frozen_parameters_unless_the_node_is_older(net, http, duty):
    net.set_params(commit_window_blocks=99)
    frozen, live = [
        (await http.get(f"{path}/params")).json()
        for path in (path_of(duty.facts.task_id), "/TrueOpen/task/v1")
    ]
    assert (frozen["params_version"], frozen["params"]["deadlines"]["commit_window_blocks"]) == ("0", "20")
    assert (live["meta"]["params_version"], live["params"]["deadlines"]["commit_window_blocks"]) == (
        "1",
        "99",
    )
    net.endpoints[0].lacks_frozen_params = True
    assert (await http.get(f"{path_of(duty.facts.task_id)}/params")).status_code == 501


async def test_a_reset_chain_keeps_its_id_and_operators_but_no_block_or_task(net, http, node, duty):
    first = LATEST.replace("latest", "1")
    before = (await http.get(first)).json()
    net.step(45)
    net.reset()
    after = (await http.get(first)).json()
    assert net.height == 1 and after["block_id"] != before["block_id"]
    assert after["block"]["header"]["chain_id"] == before["block"]["header"]["chain_id"]
    assert (await http.get(path_of(duty.facts.task_id))).status_code == 404
    assert (await node.chain.bond(node.operator.address)).jail_count == 0
    net.add_peer()
    task_id = net.submit(modelless_task())
    net.step(50)
    assert (await net.settled(task_id)).effective.verdict == "PASS"


async def test_a_later_page_must_be_read_at_the_height_of_the_first(net, http):
    net.add_peer(), net.add_peer()
    path = f"/TrueOpen/hub/v1/candidate_pool/snapshot/0x{net.chain.hub.pool.id.hex()}/members"
    first = (await http.get(path, params={"page.limit": 1})).json()
    later = {"page.page_token": first["page"]["next_page_token"]}
    net.step()
    assert (await http.get(path, params=later)).json()["code"] == 3
    assert (await http.get(path, headers={HEIGHT: "3"})).json()["code"] == 3
    second = (await http.get(path, params=later, headers={HEIGHT: "1"})).json()
    assert [member["slot"] for member in first["members"] + second["members"]] == [0, 1]
