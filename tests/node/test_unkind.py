"""A duty among Builders, endpoints, engines and disks that fail. No single fault may cost it."""

import asyncio
import shutil
import sqlite3
import threading

import pytest

from support.node import LONG, in_a_loop, rig
from support.waiting import until
from verifier.audit.run import Sources, audit
from verifier.devnet.chain.state import Conduct
from verifier.devnet.faults import BuilderFaults
from verifier.devnet.soak.tasks import Sort
from verifier.errors import EngineFault, Unavailable
from verifier.network.builders.builder import Builder
from verifier.network.errors import Advice, BuilderError, NotYet
from verifier.node.clock import Clock
from verifier.node.duty.retention import prune
from verifier.node.journal import store
from verifier.node.journal.store import Journal
from verifier.protocol.profile import EvidenceKind
from verifier.task.receipt import read_receipt

LATER = 400  # blocks for which the peers put off their commits, and so the reveal phase


def refusing(error):
    async def refuse(*_, **__):
        raise error

    return refuse


async def committed(r, **script):
    task_id = r.assign(delay=LATER, **script)
    await r.reached(task_id, "committed")
    return task_id


async def conduct(r, task_id):
    return (await r.finished(task_id)).conduct


# Builders.


@in_a_loop
async def test_one_good_builder_of_three_is_enough(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        for fault in ("down", "truncating", "corrupting", "endless", "endless_metadata", "delay_seconds"):
            for builder in r.net.builders[:2]:
                builder.faults = BuilderFaults(**{fault: 1})
            assert (await r.net.closed(r.assign())).conduct(r.address) == Conduct.REVEALED, fault


@in_a_loop
async def test_a_builder_that_hangs_or_breaks_keeps_us_from_no_other(tiny_verifier, tmp_path, monkeypatch):
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=150) as r:
        fetch_output, asked = Builder.fetch_output, []
        hanging, breaking, lagging = (builder.address for builder in r.net.builders)

        async def fetch(builder, facts):
            asked.append(builder.operator)
            if builder.operator == hanging:
                await asyncio.Event().wait()
            if builder.operator == breaking:
                raise OverflowError("an answer that no check foresaw")
            if asked.count(lagging) < 3:
                raise Unavailable("it has not seen the selection yet")
            return await fetch_output(builder, facts)

        monkeypatch.setattr(Builder, "fetch_output", fetch)
        assert await conduct(r, r.assign()) == Conduct.REVEALED
        assert asked.count(hanging) == 1


@in_a_loop
async def test_a_node_that_returns_late_asks_the_builders_before_it_names_them(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG, start=False) as r:
        r.net.faults.stalled = True
        task_id = r.assign(peers=("report", "silent"))
        r.net.step(895)
        await r.start()
        assert (await r.reached(task_id, "scored")).report is None


@in_a_loop
async def test_a_builder_that_served_us_is_not_named_when_it_fails_later(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        submit, builders = r.engine.submit, r.net.builders

        def then_all_fail(request):
            for builder in builders:
                builder.faults.down = True
            return submit(request)

        r.engine.submit = then_all_fail
        for builder in builders[:2]:
            builder.faults.withheld = {"tokens", "values"}
        r.net.faults.stalled = True
        task_id = r.assign(peers=("report", "report"))
        r.net.step(3)
        assert (await r.reached(task_id, "reported")).report == b"\x03"


@in_a_loop
async def test_a_report_that_never_lands_gives_way_to_a_commit(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        r.node.services.sender.report = refusing(Unavailable("insufficient funds"))
        task_id = r.assign(peers=("vote", "report"), withheld=["output"])
        deadline = (await r.reached(task_id, "selected")).commit_deadline
        r.net.faults.stalled = True
        r.skip_to(deadline - 20)
        await r.reached(task_id, "reported")
        r.net.withhold(task_id)
        r.skip_to(deadline - 6)
        await r.reached(task_id, "scored")


# Our own faults.


@in_a_loop
async def test_an_engine_fault_is_retried_and_is_never_a_vote_or_a_report(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=300, reveal_window_blocks=900) as r:
        r.engine.faults = 2
        assert await conduct(r, r.assign()) == Conduct.REVEALED
        r.engine.faults = 10**6
        task_id = r.assign(reveal_delay=800)
        r.skip_to((await r.reached(task_id, "selected")).commit_deadline - 20)
        record = await r.reached(task_id, "closed")  # without waiting for the peers' reveals
        assert (record.outcome, record.fault, record.round_verdict) == ("missed", "miss", None)
        r.net.step(900)
        seen = await r.finished(task_id)
        assert (seen.conduct, seen.report_height, seen.commit_routes) == (Conduct.MISSED, None, set())
        assert (await r.settled(task_id)).round_verdict == "PASS"


@in_a_loop
async def test_a_fault_in_what_only_the_assessment_needs_costs_no_vote(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        submit = r.engine.submit

        def plain_only(request):
            if request.sampling or request.probe_ids is not None:
                raise EngineFault("out of memory")
            return submit(request)

        r.engine.submit = plain_only
        task_id = r.assign()
        assert (await r.net.closed(task_id)).conduct(r.address) == Conduct.REVEALED
        assert r.record(task_id).verdict == "PASS"


@in_a_loop
async def test_nothing_is_revealed_as_missing_when_the_fault_may_be_ours(
    tiny_verifier, tmp_path, monkeypatch
):
    fetch_bundle = Builder.fetch_bundle

    async def fetch(builder, facts, profile, kind):
        if kind == EvidenceKind.WORKER_VALUE_OPENING:
            raise BuilderError(builder.operator, "timeout", "our link is too slow", Advice.NEXT_BUILDER)
        return await fetch_bundle(builder, facts, profile, kind)

    monkeypatch.setattr(Builder, "fetch_bundle", fetch)
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=900, reveal_window_blocks=30) as r:
        await r.net.closed(task_id := r.assign())
        seen = r.net.ledger.duty(task_id, r.address)
        assert seen.commit_height and not seen.reveal_routes


@in_a_loop
async def test_a_duty_that_always_fails_ends_with_its_round(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=10) as r:
        r.node.services.models.profile = refusing(RuntimeError("a fault that nobody foresaw"))
        await r.finished(task_id := r.assign())
        assert (r.record(task_id).outcome, r.node.fitness.at_risk) == ("missed", [])


# Absence and heights are not facts.


@in_a_loop
async def test_a_restart_beside_lagging_endpoints_closes_and_deletes_nothing(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG, challenge_open_window_blocks=2000) as r:
        task_ids = [r.assign(), r.assign(delay=LATER)]
        await r.finished(task_ids[0])
        await r.reached(task_ids[1], "committed")
        await r.stop()
        r.net.faults.stalled = True
        for endpoint in r.net.endpoints:
            endpoint.lag_blocks = r.net.height - r.net.ledger.duty(task_ids[0], r.address).selected_height + 1
        await r.start()
        await until(
            lambda: all(duty._absent_since is not None for duty in r.node.duties.values()) and r.node.duties
        )
        await prune(r.node.services)
        assert [r.step(task_id) for task_id in task_ids] == ["closed", "committed"]
        assert r.record(task_ids[0]).task_folder(r.settings.state_dir).exists()
        r.net.heal()
        r.net.step(LATER)
        assert await conduct(r, task_ids[1]) == Conduct.REVEALED


@in_a_loop
async def test_answers_that_lack_the_task_are_logged_and_end_nothing(tiny_verifier, tmp_path, caplog):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = await committed(r)
        for endpoint in r.net.endpoints:
            endpoint.forgetful = True
        await until(lambda: "no endpoint has the Task" in caplog.text)
        r.net.step(LATER)
        await r.net.blocks(5)
        assert r.step(task_id) == "committed"
        r.net.heal()
        assert await conduct(r, task_id) == Conduct.REVEALED


@in_a_loop
async def test_a_false_height_ends_nothing_even_if_we_believe_it(tiny_verifier, tmp_path, monkeypatch):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = await committed(r)
        with monkeypatch.context() as patch:
            patch.setattr(Clock, "height", 10**6)
            patch.setattr(Clock, "is_past", lambda *_: True)
            r.net.step(LATER)
            await r.reached(task_id, "compared")
            await r.net.blocks(10)
            assert r.record(task_id).at_risk
        assert await conduct(r, task_id) == Conduct.REVEALED


@in_a_loop
async def test_a_miss_that_rested_on_an_absent_row_is_corrected(tiny_verifier, tmp_path):
    async def absent(*_):
        return None

    async with rig(tiny_verifier, tmp_path, commit_window_blocks=900, reveal_window_blocks=150) as r:
        r.node.services.chain.result_receipt = absent
        await r.finished(task_id := r.assign())
        assert r.record(task_id).fault == "no_reveal"
        del r.node.services.chain.result_receipt
        await until(lambda: r.record(task_id).outcome == "revealed")
        record = await r.settled(task_id)
        assert (record.fault, record.in_cluster, record.paid > 0) == (None, True, True)
        assert audit(str(record.receipt_folder(r.settings.state_dir)), Sources()).ok


@in_a_loop
async def test_a_failed_precondition_reads_as_a_row_that_is_not_there(tiny_verifier, tmp_path):
    def strict(query):
        async def ask(*args):
            return await query(*args) or await refusing(NotYet("no such row yet"))()

        return ask

    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        chain = r.node.services.chain
        for name in ("commit", "result_receipt", "verification_round", "reports"):
            setattr(chain, name, strict(getattr(chain, name)))
        assert await conduct(r, r.assign()) == Conduct.REVEALED


@in_a_loop
async def test_an_outage_of_the_chain_loses_nothing(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = r.assign(delay=20)
        await until(lambda: r.step(task_id))
        r.net.faults.endpoints_down = {0, 1}
        await r.net.blocks(30)
        r.net.faults.endpoints_down = {0}
        assert await conduct(r, task_id) == Conduct.REVEALED


@in_a_loop
async def test_a_reveal_that_left_is_no_miss_when_we_return_after_the_cleanup(tiny_verifier, tmp_path):
    windows = {"commit_window_blocks": 900, "reveal_window_blocks": 100, "max_evidence_retention_blocks": 10}
    async with rig(tiny_verifier, tmp_path, **windows) as r:
        r.node.services.chain.result_receipt = refusing(Unavailable("the node dies before it sees this"))
        await r.net.closed(task_id := r.assign())
        await r.stop()
        r.net.step(150)
        await r.start()
        assert (await r.node.services.chain.task(task_id)).terminal
        record = await until(lambda: (record := r.record(task_id)).finished and record)
        assert (record.outcome in ("revealed", "unknown"), record.fault) == (True, None)
        assert read_receipt(record.receipt_folder(r.settings.state_dir)).salt == record.salt


@in_a_loop
async def test_a_task_that_the_chain_has_long_forgotten_ends_its_duty(tiny_verifier, tmp_path, monkeypatch):
    monkeypatch.setattr("verifier.node.duty.state._FORGOTTEN_SECONDS", 0.1)
    async with rig(
        tiny_verifier, tmp_path, commit_window_blocks=200, reveal_window_blocks=10, firm_seconds=0.2
    ) as r:
        record = await r.reached(task_id := r.assign(delay=190), "committed")
        for endpoint in r.net.endpoints:
            endpoint.forgetful = True
        await r.net.blocks(20)
        assert r.record(task_id).at_risk, "its deadlines have not passed"
        r.skip_to(record.verify_deadline + 1)
        record = await until(lambda: (record := r.record(task_id)).finished and record)
        assert (record.outcome, record.may_jail(r.net.height)) == ("missed", False)


# A reveal needs only the journal, the key and one endpoint.


@in_a_loop
async def test_a_restart_reveals_with_no_profile_folder_no_model_and_no_builder(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = await committed(r)
        await r.stop()
        served = r.settings.profiles[0]
        moved = served.model_copy(update={"manifest": tmp_path / "profile"})
        r.settings = r.settings.model_copy(update={"profiles": [moved]})
        r.engine.faults, r.net.faults.endpoints_down = 10**6, {0}
        for builder in r.net.builders:
            builder.faults.down = True
        r.net.step(LATER)
        await r.start()
        assert (await r.net.closed(task_id)).conduct(r.address) == Conduct.REVEALED
        seen = r.net.ledger.duty(task_id, r.address)
        assert (seen.reveal_routes - {"simulate"}, seen.conflicts) == ({"transaction"}, set())

        await r.stop()
        r.net.heal()
        r.engine.faults = 0
        shutil.copytree(served.manifest, moved.manifest)
        await r.start()
        await until((r.record(task_id).receipt_folder(r.settings.state_dir) / "receipt.json").exists)


@pytest.mark.parametrize("sort", [Sort.NOT_THE_DECODE, Sort.OUTSIDE_VOCABULARY, Sort.MALFORMED_VALUES])
@in_a_loop
async def test_a_restart_while_we_hold_back_commits_with_no_model_and_no_builder(
    tiny_verifier, tmp_path, sort
):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = r.assign(sort, peers=("vote", "silent"))
        record = await until(lambda: (record := r.record(task_id)) and record.stack and record)
        await r.stop()
        r.engine.may_load.clear()
        for builder in r.net.builders:
            builder.faults.down = True
        r.net.faults.stalled = True
        r.skip_to(record.commit_deadline - 8)
        await r.start()
        await r.reached(task_id, "scored")


@in_a_loop
async def test_a_cold_restart_after_scoring_keeps_the_task_folder_and_the_assessment(
    tiny_verifier, tmp_path, monkeypatch
):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        with monkeypatch.context() as patch:
            patch.setattr(Builder, "fetch_input", lambda *_: asyncio.Event().wait())
            patch.setattr("verifier.node.duty.assessing._INPUT_SECONDS", 1000)
            task_id = await committed(r)
            await r.stop()
        monkeypatch.setattr("verifier.node.duty.state.Duty.grace_seconds", 0.1)
        r.engine.may_load.clear()
        r.net.step(LATER)
        await r.start()
        record, state = await r.reached(task_id, "closed"), r.settings.state_dir
        await until((record.task_folder(state) / "task.json").exists)
        assert (record.outcome, record.assessment) == ("revealed", None)

        r.engine.may_load.set()
        r.engine.faults = 10**6
        await r.stop()
        r.engine.faults = 0
        for builder in r.net.builders:
            builder.faults.down = True
        await r.start()
        await until(lambda: r.record(task_id).assessment)
        await r.finished(task_id)
        assert (
            read_receipt(record.receipt_folder(state)).assessment == r.record(task_id).assessment is not None
        )


@in_a_loop
async def test_a_restart_on_a_read_only_disk_reveals_and_a_later_one_makes_the_receipt(
    tiny_verifier, tmp_path, monkeypatch
):
    def read_only(_):
        raise OSError(30, "Read-only file system")

    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = await committed(r)
        await r.stop()
        r.net.step(LATER)
        with monkeypatch.context() as patch:
            patch.setattr(store, "open_for_writing", read_only)
            patch.setattr("verifier.node.duty.archive.write_receipt", lambda *_, **__: read_only(_))
            await r.start()
            assert (await r.net.closed(task_id)).conduct(r.address) == Conduct.REVEALED
            await until(lambda: not r.node.fitness.at_risk)
            assert "journal" in r.node.fitness.obstacles()
            assert r.node.services.journal.duty(task_id.hex(), 1).step == "committed"
            await r.stop()
        await r.start()
        await r.finished(task_id)
        record = r.record(task_id)
        assert (record.outcome, r.node.services.journal.has_revealed()) == ("revealed", True)
        assert audit(str(record.receipt_folder(r.settings.state_dir)), Sources()).ok


@pytest.mark.parametrize("writes", ["fail", "hang"])
@in_a_loop
async def test_a_whole_duty_is_served_from_memory_and_stored_when_the_disk_returns(
    tiny_verifier, tmp_path, monkeypatch, writes
):
    write, mended = Journal.write, threading.Event()

    def failing(journal, record, *args):
        if writes == "hang" and record.salt:
            mended.wait()
        if writes == "fail" and not mended.is_set():
            raise sqlite3.OperationalError("disk I/O error")
        write(journal, record, *args)

    monkeypatch.setattr(Journal, "write", failing)
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        try:
            task_id = r.assign()
            assert (await r.net.closed(task_id)).conduct(r.address) == Conduct.REVEALED
            assert "journal" in r.node.fitness.obstacles()
        finally:
            mended.set()
        journal = r.node.services.journal
        stored = await until(lambda: (record := journal.duty(task_id.hex(), 1)) and record.outcome and record)
        steps = ["assigned", "selected", "scored", "committed", "compared", "revealed", "closed"]
        assert [passage.step for passage in journal.passages(stored)] == steps
        await until(lambda: "journal" not in r.node.fitness.obstacles())
