"""`devnet up` in this event loop, with a real node that it did not make, steered over its control routes."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx
import pytest
from typer.testing import CliRunner

from support.node import SharedEngine, make_blocks_when_idle
from support.waiting import until
from verifier import Verifier
from verifier.cli.devnet import app
from verifier.devnet import up
from verifier.devnet.nodes import running_node, write_node
from verifier.devnet.tiny import write_tiny_model
from verifier.errors import BadInput
from verifier.network.hedge import cancel
from verifier.node.settings import load_settings

pytestmark = pytest.mark.anyio
PARAMS = replace(up.PARAMS, block_seconds=None, commit_window_blocks=900)


@asynccontextmanager
async def devnet_up(verifier, folder, tasks=0):
    started, events, stop = [], [], asyncio.Event()
    listeners = (lambda *made: started.extend(made)), events.append
    running = asyncio.create_task(
        up.run_network(verifier, folder, PARAMS, stop, *listeners, tasks=tasks, every=0, assign=False)
    )
    net, node = await until(lambda: started)
    blocks = asyncio.create_task(make_blocks_when_idle(net, 0.05))
    try:
        yield net, node, events
    finally:
        stop.set()
        await cancel(blocks)
        await running


async def devnet(*arguments):
    return await asyncio.to_thread(CliRunner().invoke, app, [*map(str, arguments), "--json"])


async def steer(net, *arguments):
    done = await devnet(*arguments, "--chain", net.chain_urls[0])
    assert done.exit_code == 0, done.exception
    return json.loads(done.stdout)


async def test_the_worker_waits_for_any_nodes_stream_and_the_node_is_audited_and_paid(
    tiny_verifier, tmp_path
):
    async with devnet_up(tiny_verifier, tmp_path / "up", tasks=1) as (net, _, events):
        stranger = write_node(net, tmp_path / "stranger", [tiny_verifier.model])
        await net.blocks(3)
        assert not net.chain.tasks
        engine = SharedEngine(tiny_verifier.scorer)
        async with running_node(load_settings(stranger.config), stranger.operator, lambda *_: engine):
            totals = net.ledger.totals[stranger.address]
            await until(lambda: totals.audited)
            await steer(net, "skip", "--blocks", 200)
            await until(lambda: events[-1]["event"] == "settled")
    assert (totals.revealed, totals.faults, events[-1]["pay"]) == (1, 0, totals.pay) and totals.pay > 0
    assert {"verdict": "PASS", "node": "revealed"}.items() <= next(
        event for event in events if event["event"] == "closed" and event["task_id"] == events[-1]["task_id"]
    ).items()


async def test_an_assigned_order_holds_its_peers_and_jails_an_absent_node(tiny_verifier, tmp_path):
    async with devnet_up(tiny_verifier, tmp_path) as (net, node, _):
        assert (await steer(net, "fund", node.address.upper(), "--amount", 5))["balance"] == 10**12 + 5
        placed = await steer(net, "order", "--assign", node.address, "--hold-until", 800)
        round_ = net.chain.round(bytes.fromhex(placed["task_id"]), 1)
        assert (placed["selected"], placed["commit_deadline"]) == ([node.address], round_.commit_deadline)
        net.faults.stalled = True
        assert (await steer(net, "skip", "--to", 800))["height"] == 800 and not round_.commits
        assert await steer(net, "skip", "--epochs", 1) == {"height": 840, "epoch": 7}
        assert len(round_.commits) == 2
        await steer(net, "skip", "--blocks", 2000)
        assert net.chain.hub.nodes[node.address].jail_count == 1


async def test_mistakes_are_named(tiny_verifier, tmp_path):
    async with devnet_up(tiny_verifier, tmp_path) as (net, node, _):
        chain = "--chain", net.chain_urls[0]
        for arguments, reason in (
            (("order", *chain), "no node that may be drawn is listening"),
            (("order", *chain, "--assign", node.operator.service_key.address), "not found"),
            (("order", *chain, "--assign", node.address, "--hold-until", 10**6), "less than 900"),
            (("skip", *chain, "--blocks", 10**6), "at most 100,000"),
            (("skip", *chain), "give one of"),
            (("fund", "nobody", *chain), "ADDRESS"),
            (("fund", node.address, "--amount", 10**16, *chain), "amount"),
            (("fund", node.address, "--chain", "nowhere"), "must be a URL"),
            (("fund", node.address, "--chain", net.chain_urls[0] + "/else"), "not one of"),
            (("up", "--set", "commit_blocks=5"), "no parameter"),
            (("up", "--set", "commit_window_blocks=soon"), "whole number"),
            (("up", "--set", "commit_window_blocks=0"), "above 0"),
        ):
            error = (await devnet(*arguments)).exception
            assert isinstance(error, BadInput) and reason in str(error), (arguments, error)
        async with httpx.AsyncClient(trust_env=False) as client:
            assert (await client.post(f"{net.chain_urls[0]}/devnet/skip", content=b"[")).status_code == 400


async def test_a_worker_that_cannot_answer_ends_the_devnet_with_the_cause(tmp_path):
    verifier = Verifier(write_tiny_model(tmp_path / "model", context_length=64))
    listeners = (lambda *_: None), print
    with pytest.raises(BadInput, match="do not fit 64"):
        await up.run_network(
            verifier, tmp_path / "up", PARAMS, asyncio.Event(), *listeners, tasks=1, every=0, assign=False
        )
