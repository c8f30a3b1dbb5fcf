"""The doctor, on a fit node and on each kind of unfit one."""

from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from support.node import LONG, in_a_loop, rig
from verifier.engine.interface import MemoryPlan
from verifier.errors import BadInput
from verifier.network.errors import Malformed
from verifier.node.doctor.examination import examine
from verifier.node.keys import Keyring
from verifier.protocol.signatures import SigningKey


@pytest.fixture
def doctor(monkeypatch):
    """Gives the rows by id. The device's own checks are left to the test that runs the command."""
    monkeypatch.setattr("verifier.node.doctor.engine.examine_device", lambda _: ())

    async def run(r, keys=None, own_start_seconds=0, **chain):
        r.engine.wait_ready = lambda: True
        monkeypatch.setattr("verifier.node.models.configured_engine", lambda *_: r.engine)
        settings = r.settings.model_copy(update={"chain": r.settings.chain.model_copy(update=chain)})
        return {row.id: row for row in await examine(settings, keys or Keyring(r.keys), own_start_seconds)}

    return run


def problems(rows):
    assert all(bool(row.fix) == (row.status in ("WARN", "FAIL")) for row in rows.values())
    return {name: row.status for name, row in rows.items() if row.fix}


def bindings(r):
    return [builder.streams.counts["binding"] for builder in r.net.builders]


@in_a_loop
async def test_it_binds_every_stream_and_reads_a_real_task_but_evicts_no_node(
    tiny_verifier, tmp_path, doctor
):
    async with rig(tiny_verifier, tmp_path, start=False, **LONG) as r:
        await r.net.blocks(3)
        rows = await doctor(r)
        assert (problems(rows), rows["task"].status, bindings(r)) == ({}, "SKIPPED", [1, 1, 1])

        await r.start()
        await r.until(lambda: len(r.node.services.candidacy.bound) == 3)
        await r.settled(r.assign())
        r.node.reporting.start_seconds = 2.5
        await r.node.reporting.store()
        asked, rows = len(r.engine.requests), await doctor(r)
        assert (problems(rows), bindings(r), len(r.engine.requests)) == ({}, [2, 2, 2], asked)
        assert rows["task"].detail.endswith("window, round, commit, reveal, settlement")
        assert rows["start"].detail.startswith("2.5 s")


@in_a_loop
async def test_it_gives_each_problem_its_fix(tiny_verifier, tmp_path, doctor):
    async with rig(tiny_verifier, tmp_path, start=False, **LONG) as r:
        await r.net.blocks(3)
        r.net.chain.hub.nodes[r.address].jail_count = 2
        r.net.fund(r.folder.operator.service_key.address, 5 - 10**12)
        r.net.builders[0].faults.no_stream, r.net.faults.endpoints_down = True, {1}
        r.engine.tokens_per_second = 0.001
        r.engine.info = replace(r.engine.info, memory=MemoryPlan("cuda", *[10**9] * 7, longest_task=100))
        rows = await doctor(r, own_start_seconds=10**4)
        assert problems(rows) == {
            **dict.fromkeys(("chain-2", "streams", "memory", "start"), "WARN"),
            **dict.fromkeys(("fees", "jail", "speed"), "FAIL"),
        }
        assert "streamed from host memory" in rows["memory"].detail
        for keys in (Keyring([SigningKey()]), BadInput("the password is wrong")):
            rows = await doctor(r, keys)
            assert (rows["key"].status, rows["bond"].status, rows["model"].status) == (
                "FAIL",
                "SKIPPED",
                "PASS",
            )


@in_a_loop
async def test_it_never_advises_paying_again_for_a_bond_that_is_pending(tiny_verifier, tmp_path, doctor):
    async with rig(tiny_verifier, tmp_path, start=False, epoch_length_blocks=10_000) as r:
        node = r.net.chain.hub.nodes[r.address]
        node.earlier_bond, node.effective_epoch = 0, 1
        bond = (await doctor(r))["bond"]
        assert ("at block 10000" in bond.detail, "top-up" in bond.fix) == (True, False)
        node.bond = 400_000
        assert "Add 600,000 uusdc" in (await doctor(r))["bond"].fix


@in_a_loop
async def test_a_password_in_an_endpoint_works_and_is_never_shown(tiny_verifier, tmp_path, doctor):
    async with rig(tiny_verifier, tmp_path, start=False) as r:
        for endpoint in r.net.endpoints:
            endpoint.password = "hunter2"
        urls = [endpoint.url_with_password for endpoint in r.net.endpoints]
        r.net.endpoints[0].password = "changed"
        rows = await doctor(r, endpoints=[*urls, "http://user:hunter2/@127.0.0.1:99999"])
        assert (rows["chain"].status, rows["chain-1"].status, rows["settings"].status) == (
            "PASS",
            "WARN",
            "FAIL",
        )
        assert "hunter2" not in str(rows)
        r.net.faults.endpoints_down = {0, 1}
        rows = await doctor(r, endpoints=urls)
        assert (rows["chain"].status, rows["key"].status) == ("FAIL", "SKIPPED")


@in_a_loop
async def test_it_names_another_wire_and_a_task_that_it_cannot_read(
    tiny_verifier, tmp_path, doctor, monkeypatch
):
    async def malformed(*_):
        raise Malformed("'slot': Field required")

    async with rig(tiny_verifier, tmp_path, start=False, **LONG) as r:
        await r.net.selected(r.assign())
        monkeypatch.setattr("verifier.network.chain.client.Chain.task_builders", malformed)
        row = (await doctor(r))["task"]
        assert (row.status, "the Builders of Task" in row.detail) == ("FAIL", True)
        monkeypatch.setattr("verifier.network.chain.compatibility.TASK_SCHEMA", 0)
        before, rows = bindings(r), await doctor(r)
        assert ("a wire newer than v0.6.1" in rows["wire"].detail, bindings(r)) == (True, before)


@in_a_loop
async def test_a_banned_operator_is_not_told_to_register(tiny_verifier, tmp_path, doctor, monkeypatch):
    monkeypatch.setattr("verifier.network.chain.client.Chain.service_key", AsyncMock(return_value=None))
    async with rig(tiny_verifier, tmp_path, start=False) as r:
        assert "operator register" in (await doctor(r))["key"].detail
        r.net.chain.hub.nodes[r.address].banned = True
        assert "banned for good" in (await doctor(r))["key"].detail
