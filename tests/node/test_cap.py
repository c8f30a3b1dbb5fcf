"""The cap counts every jailing that has happened or still could, and each of them once."""

import logging
import shutil

import pytest

from support.node import LONG, in_a_loop, rig
from support.waiting import until
from verifier.node.doctor.operator import examine_standing
from verifier.node.doctor.state import read_state
from verifier.node.fitness.exposure import Exposure
from verifier.node.journal.store import Journal
from verifier.node.standing import LAG_BLOCKS

PROVEN = "[duties]\nmax_at_risk_at_first = 2"


async def counted(r):
    await r.node.fitness.read_standing()
    exposure = r.node.fitness.exposure
    return exposure.jailings, exposure.faults, exposure.strangers, exposure.open


async def doctors_row(r):
    services = r.node.services
    found = await examine_standing(
        r.settings, services.chain, services.identity, services.sender, read_state(r.settings)
    )
    return found[-1]


@in_a_loop
async def test_a_miss_counts_once_until_and_after_it_settles_and_across_restarts(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, more=PROVEN, **LONG) as r:
        r.engine.faults = 10**9
        task_id = r.assign()
        record = await r.reached(task_id, "selected")
        assert await counted(r) == (0, 0, 0, 1)
        r.skip_to(record.commit_deadline + 1)
        await until(lambda: r.record(task_id).outcome)
        assert await counted(r) == (0, 1, 0, 0)
        await r.stop()
        await r.start()
        await r.ready()
        assert await counted(r) == (0, 1, 0, 0)
        await r.stop()
        while not r.net.chain.find(task_id).finality_height:
            r.net.step()
        r.net.step(LAG_BLOCKS)
        await r.start()
        await until(lambda: r.node.fitness.standing)
        assert await counted(r) == (1, 0, 0, 0)
        await r.ready()
        assert ((await doctors_row(r)).status, await counted(r)) == ("WARN", (1, 0, 0, 0))


@in_a_loop
async def test_an_old_state_folder_counts_its_foreign_duties_even_once_acknowledged(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, more=PROVEN, **LONG) as r:
        await r.stop()
        backup = shutil.copytree(r.settings.state_dir, tmp_path / "backup")
        await r.start()
        tasks = [r.assign(peers=("vote", "silent")) for _ in range(2)]
        for task_id in tasks:
            await r.reached(task_id, "committed")
        await r.stop()
        r.settings = r.settings.model_copy(update={"state_dir": backup})
        await r.start()
        await until(lambda: all((record := r.record(task_id)) and record.outcome for task_id in tasks))
        assert "foreign_commit" in r.node.fitness.obstacles()
        await r.stop()
        with Journal(backup) as journal:
            journal.set_meta(foreign_commit=None)
        await r.start()
        await until(lambda: r.node.fitness.obstacles().keys() == {"jail"})
        assert await counted(r) == (0, 2, 0, 0)


@in_a_loop
async def test_a_duty_that_was_missed_before_the_journal_began_counts_until_it_settles(
    tiny_verifier, tmp_path
):
    params = {"commit_window_blocks": 2, "challenge_open_window_blocks": 2000}
    async with rig(tiny_verifier, tmp_path, start=False, **params) as r:
        task_id = r.assign()
        r.net.step(70)
        await r.net.closed(task_id)
        await r.start()
        await until(lambda: r.node.fitness.obstacles().keys() == {"jail"})
        assert (await counted(r), r.record(task_id)) == ((0, 0, 1, 0), None)


@in_a_loop
async def test_at_two_jailings_the_log_status_and_doctor_say_why_and_what_the_way_out_risks(
    tiny_verifier, tmp_path, caplog
):
    caplog.set_level(logging.WARNING)
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        await r.finished(task_id := r.assign())
        r.net.chain.hub.nodes[r.address].jail_count = 2
        await r.node.fitness.read_standing()
        await r.node.reporting.store()
        row = await doctors_row(r)
        logged = await until(lambda: [line.fields for line in caplog.records if line.msg == "no new duties"])
        await r.stop()
    status = r.status(task_id)["node"]
    assert (row.status, status["running"]) == ("FAIL", False)
    for words in (logged[-1]["reason"], status["obstacles"]["jail"], f"{row.detail} {row.fix}"):
        for part in (
            "2 jailings",
            "waiting does not help",
            "duties.max_at_risk = 3",
            "bans the operator for good",
            "whole bond",
        ):
            assert part in words


@pytest.mark.parametrize(
    ("counts", "cap", "setting", "advice"),
    [
        ((1, 0, 0, 1), 2, "max_at_risk", None),
        ((0, 0, 0, 0), 0, "max_at_risk", "duties.max_at_risk is 0"),
        ((1, 0, 1, 0), 2, "max_at_risk", "come free when those duties settle"),
        ((1, 0, 0, 0), 1, "max_at_risk_at_first", "duties.max_at_risk_at_first = 2"),
        ((1, 1, 0, 0), 2, "max_at_risk", "1 jailing and 1 fault that has not settled"),
        ((2, 1, 0, 0), 3, "max_at_risk", "lock its bond"),
    ],
)
def test_the_advice_fits_what_fills_the_cap(counts, cap, setting, advice):
    problem = Exposure(*counts, cap, setting, ban=3).problem
    assert advice in str(problem) if advice else problem is None
