"""The node as a process: what it starts despite, what it refuses, and how it stops."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, suppress

import httpx
import pytest

from support.node import LONG, in_a_loop, rig
from support.waiting import until
from verifier.devnet.chain.state import Conduct
from verifier.errors import BadInput, Unavailable
from verifier.network.keystore import save_key
from verifier.node.daemon import Node
from verifier.node.journal.store import Journal
from verifier.node.keys import Keyring
from verifier.node.process import run_duty, run_node
from verifier.node.salvage import settings_to_run
from verifier.protocol.signatures import SigningKey


def edit(r, old, new):
    text = r.folder.config.read_text()
    assert old in text
    r.folder.config.write_text(text.replace(old, new, 1))


def busy_port(r):
    return socket.create_server(("127.0.0.1", r.settings.metrics.port))


MISTAKES = {
    "missing.pem": ("[chain]", '[chain]\nca_file = "missing.pem"'),
    "chain endpoint": ("endpoints = [", 'endpoints = ["http://127.0.0.1:99999", '),
    "[bus]": ("[chain]", "[bus]\nenabled = true\n[chain]"),
    "not valid TOML": ("[metrics]", "[duties]\nmax_at_risk = two\n[metrics]"),
    "is for chain_id": ('id = "', 'id = "mistyped-'),
}


@asynccontextmanager
async def running(r, monkeypatch, keys=None):
    """`verifier run` in this loop, with the tests' engine. Gives the event that stops it, and its task."""
    monkeypatch.setattr("verifier.node.models.configured_engine", lambda *_: r.engine.loaded())

    monkeypatch.setattr("verifier.node.daemon._GRACE_SECONDS", 0.1)

    def note(*arguments):
        r.node = Node(*arguments)
        return r.node

    monkeypatch.setattr("verifier.node.process.Node", note)
    settings, mistake = settings_to_run(r.folder.config)
    stop, r.node = asyncio.Event(), None
    task = asyncio.create_task(run_node(settings, keys or Keyring(r.keys), stop, mistake=mistake))
    try:
        yield stop, task
    finally:
        if task.cancel():
            with suppress(asyncio.CancelledError):
                await task


async def committed_then_stopped(r):
    """The reveal phase begins when the test skips to the commit deadline."""
    task_id = r.assign(peers=("vote", "silent"))
    record = await r.reached(task_id, "committed")
    await r.stop()
    return task_id, record.commit_deadline


async def obstacles(r):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        with suppress(httpx.TransportError):
            return (await client.get(f"{r.folder.metrics_url}/ready")).json()["obstacles"]
    return {"starting": ""}


@pytest.mark.parametrize("cause", MISTAKES)
@in_a_loop
async def test_a_mistaken_setting_ends_a_start_only_when_no_duty_is_open(
    tiny_verifier, tmp_path, monkeypatch, cause
):
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=400, reveal_window_blocks=400) as r:
        task_id, deadline = await committed_then_stopped(r)
        edit(r, *MISTAKES[cause])
        r.skip_to(deadline)
        async with running(r, monkeypatch) as (stop, task):
            await until(lambda: r.node)
            assert cause in (await obstacles(r))["settings"]
            stop.set()
            assert await task
        assert r.address in r.net.chain.round(task_id, 1).reveals
        with pytest.raises(BadInput) as refusal:
            async with running(r, monkeypatch) as (_, task):
                await task
        assert cause in str(refusal.value)


@in_a_loop
async def test_a_busy_metrics_port_is_taken_once_it_is_free(tiny_verifier, tmp_path, monkeypatch):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        await r.stop()
        with busy_port(r), pytest.raises(BadInput, match="cannot serve metrics"):
            async with running(r, monkeypatch) as (_, task):
                await task
        await r.start()
        await committed_then_stopped(r)
        with busy_port(r) as holder:
            async with running(r, monkeypatch):
                await until(lambda: r.node and r.node.fitness.obstacles().keys() == {"metrics"})
                holder.close()
                await r.ready()
                assert await obstacles(r) == {}


@in_a_loop
async def test_with_stderr_blocked_and_the_profile_gone_sighup_still_drains_a_reveal(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id, deadline = await committed_then_stopped(r)
        edit(r, 'manifest = "', 'manifest = "gone')
        source, sink = os.pipe()
        os.set_blocking(sink, False)
        with suppress(BlockingIOError):
            while True:
                os.write(sink, b"\n" * 4096)
        os.set_blocking(sink, True)
        command = sys.executable, "-m", "verifier", "run", "--json", "--config", r.folder.config
        with subprocess.Popen(command, stderr=sink, stdout=subprocess.PIPE) as node:
            try:
                while "log" not in (found := await obstacles(r)):
                    assert node.poll() is None
                    await asyncio.sleep(0.3)
                assert "no Profile at" in found["model"]
                for _ in range(2):  # a closing terminal may send several
                    node.send_signal(signal.SIGHUP)
                    while "draining" not in await obstacles(r):
                        assert node.poll() is None
                r.skip_to(deadline)
                assert await asyncio.to_thread(node.wait, 90) == 0
                assert json.loads(node.stdout.read()) == {"stopped": "drained"}
            finally:
                node.kill()
                os.close(source), os.close(sink)
        assert r.address in r.net.chain.round(task_id, 1).reveals


@pytest.mark.parametrize("is_up", [True, False], ids=["running", "starting"])
@in_a_loop
async def test_a_drain_ends_although_the_chain_is_gone(tiny_verifier, tmp_path, monkeypatch, is_up):
    for name, value in (("_MARGIN", 0.001), ("_LEAST_SECONDS", 0.2)):
        monkeypatch.setattr(f"verifier.node.drain.{name}", value)
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id, _ = await committed_then_stopped(r)
        r.net.faults.endpoints_down = set() if is_up else {0, 1}
        async with running(r, monkeypatch) as (stop, task):
            await until(lambda: r.node or not is_up)
            r.net.faults.endpoints_down = {0, 1}
            stop.set()
            assert await task is False
        with pytest.raises(Unavailable, match="stopped before the duty had ended"):
            await run_duty(r.settings, Keyring(r.keys), task_id, stop)


@in_a_loop
async def test_failing_writes_show_in_ready_and_hold_up_neither_the_reveal_nor_the_drain(
    tiny_verifier, tmp_path, monkeypatch
):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id, deadline = await committed_then_stopped(r)
        async with running(r, monkeypatch) as (stop, task):
            await until(lambda: r.node)
            await r.ready()
            journal = r.node.services.journal
            await r.node.services.on_disk(journal._db.execute, "PRAGMA query_only = ON")
            await until(lambda: journal.problem)
            assert "cannot be written" in (await obstacles(r))["journal"]
            stop.set()
            r.skip_to(deadline)
            assert await task
        assert r.address in r.net.chain.round(task_id, 1).reveals


@in_a_loop
async def test_a_node_that_waits_for_the_chain_with_no_duty_stops_when_asked(
    tiny_verifier, tmp_path, monkeypatch
):
    async with rig(tiny_verifier, tmp_path) as r:
        await r.stop()
        r.net.faults.endpoints_down = {0, 1}
        async with running(r, monkeypatch) as (stop, task):
            while not (found := await obstacles(r))["starting"]:
                await r.net.blocks()
            assert (found.keys(), task.done()) == ({"starting"}, False)
            stop.set()
            assert await task


@in_a_loop
async def test_a_false_height_is_never_stored_and_a_stored_one_stops_no_start(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, firm_seconds=0.2, **LONG) as r:
        services = r.node.services
        for liar in reversed(r.net.endpoints):
            liar.height_offset, asked = 1_000_000, liar.requests.total()
            await until(lambda liar=liar, asked=asked: liar.requests.total() > asked + 1)
            await r.node.reporting.store()
            assert max(services.clock.height, int(services.journal.meta()["height"])) <= r.net.height
            await until(lambda: services.metrics.gauges()["endpoints_failing"])
            liar.height_offset = 0
            await until(lambda: not services.metrics.gauges()["endpoints_failing"])
        await r.stop()
        with Journal(r.settings.state_dir) as journal:  # as version 1 left it after such a lie
            poisoned = {"height": r.net.height + 1_000_000, "block_time": "2020-01-01T00:00:00+00:00"}
            journal.set_meta(**poisoned, first_block=None, recent_block=None)
        await r.start()
        await r.ready()
        assert (await r.finished(r.assign())).conduct == Conduct.REVEALED


@in_a_loop
async def test_a_reset_chain_is_known_by_a_blocks_hash_and_a_lagging_one_is_not_taken_for_it(
    tiny_verifier, tmp_path
):
    async with rig(tiny_verifier, tmp_path, firm_seconds=0.1) as r:
        await until(lambda: "recent_block" in r.node.services.journal.meta())
        await r.stop()
        for endpoint in r.net.endpoints:
            endpoint.lag_blocks = r.net.height - 2
        await r.start()
        await r.ready()
        await r.stop()
        r.net.heal()
        r.net.reset()
        with pytest.raises(BadInput, match="earlier chain of the same name"):
            await r.start()


@in_a_loop
async def test_a_rotation_is_crossed_with_a_duty_open_and_no_restart(tiny_verifier, tmp_path, monkeypatch):
    monkeypatch.setattr("verifier.node.fitness.rotation._PAUSE_SECONDS", 0.1)
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id, deadline = await committed_then_stopped(r)
        r.net.rotate(r.address, (new := SigningKey()).public_key, at=deadline - 1)
        async with running(r, monkeypatch, Keyring(r.keys, "password")):

            def trouble():
                return r.node.fitness.obstacles().get("key", "") if r.node else ""

            await until(lambda: "next-service-key.json" in trouble())
            save_key(r.settings.key.next_keystore, new, "password", cost=1024)
            await until(lambda: f"to {new.address}" in trouble())
            r.net.fund(new.address)
            await r.ready()
            r.skip_to(deadline)
            record = await r.reached(task_id, "revealed")
            assert (record.commit_public_key, record.reveal_public_key) == (
                r.keys[0].public_key,
                new.public_key,
            )
            await r.ready()  # so the streams are bound under the new key
        async with running(r, monkeypatch, Keyring(r.keys, "password")):
            await until(lambda: r.node)
            assert r.node.services.identity.key.address == new.address


@in_a_loop
async def test_after_a_restart_an_open_duty_goes_before_other_models_and_the_warm_up(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        r.engine.faults = 10**9
        await r.reached(task_id := r.assign(), "selected")
        await r.stop()
        (served,), loads = r.settings.profiles, []
        other = served.model_copy(update={"version": 2})
        r.settings = r.settings.model_copy(update={"profiles": [other, served]})
        r.engine.faults, r.engine.ready = 0, False
        r.engine.may_load.clear()
        await r.start()
        models, load = r.node.services.models, r.node.services.models.load
        models.load = lambda key: loads.append(key) or load(key)
        await until(lambda: loads and r.node.fitness.standing)
        assert set(loads) == {served.key}
        r.engine.may_load.set()
        assert (await r.finished(task_id)).conduct == Conduct.REVEALED
        assert (other.key in loads, "model" in r.node.fitness.obstacles()) == (True, True)
