"""A real node's duties on the devnet, from a raised hand to settlement, judged by what the chain saw."""

import json
import logging
from dataclasses import replace

import pytest

from support.node import LONG, in_a_loop, rig
from support.waiting import until
from verifier.audit.run import Sources, audit
from verifier.devnet.chain.state import Conduct
from verifier.devnet.faults import BuilderFaults
from verifier.devnet.peers import Script
from verifier.node.duty.retention import prune
from verifier.node.journal import views
from verifier.protocol.signatures import SigningKey
from verifier.task.receipt import read_receipt

SOON_SETTLED = {"commit_window_blocks": 900, "reveal_window_blocks": 150}


def events(caplog, name):
    return [record.fields for record in caplog.records if record.getMessage() == name]


@in_a_loop
async def test_a_duty_goes_from_a_hand_to_its_pay_and_leaves_no_secret_in_the_log(
    tiny_verifier, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG, "verifier")
    async with rig(
        tiny_verifier, tmp_path, **SOON_SETTLED, open_verify_builder_proposal_window_blocks=30
    ) as r:
        journal, state = r.node.services.journal, r.settings.state_dir
        assert not journal.has_revealed()
        task_id = r.net.submit(r.task())
        seen, record = await r.finished(task_id), await r.settled(task_id)
        assert (seen.conduct, "finalize" in seen.reveal_routes) == (Conduct.REVEALED, True)
        assert (record.outcome, record.verdict, record.in_cluster, record.fault) == (
            "revealed",
            "PASS",
            True,
            None,
        )
        assert record.paid == journal.earned() == seen.pay > 0
        assert (record.commit_height, record.reveal_height) == (seen.commit_height, seen.reveal_height)
        steps = ["raised", "selected", "scored", "committed", "compared", "revealed", "closed", "settled"]
        assert [passage.step for passage in journal.passages(record)] == steps
        assert journal.has_revealed() and not journal.unfinished()
        await until(lambda: all(one.streams.counts["verify_result_submitted"] for one in r.net.builders))

        receipt = read_receipt(record.receipt_folder(state))
        assert receipt.assessment == record.assessment and not receipt.placeholder
        assert audit(
            str(record.receipt_folder(state)), Sources(task=record.task_folder(state)), strict=True
        ).ok
        assert views.board(state, 5)["workers"][0]["tasks"] == 1
        logged = "".join(f"{line.getMessage()}{getattr(line, 'fields', '')}" for line in caplog.records)
        assert receipt.salt.hex() not in logged + json.dumps(r.status(task_id))
        assert {path.stat().st_mode & 0o077 for path in state.rglob("*") if path.is_file()} == {0}


@in_a_loop
async def test_the_task_folder_is_assessed_offline_as_the_node_assessed_it(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        await r.finished(task_id := r.assign(r.greedy_task()))
        record = r.record(task_id)
        folder = record.task_folder(r.settings.state_dir)
        assert tiny_verifier.verify(folder).receipt.assessment == record.assessment
        assert record.assessment.finding("commitment").status == "pass"
        stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
        assert str(tiny_verifier.folder.parent).encode() not in stored


@in_a_loop
async def test_a_hand_that_drew_nobody_frees_its_place_long_before_the_assignment_deadline(
    tiny_verifier, tmp_path
):
    windows = {"verify_open_deadline_blocks": 900, "open_verify_builder_proposal_window_blocks": 30}
    async with rig(tiny_verifier, tmp_path, **windows) as r:
        r.peers[0].script = Script(raises_hand=False)
        task_id = r.net.submit(r.task())
        record = await r.reached(task_id, "unanswered")
        assert (record.outcome, r.node.fitness.at_risk) == (None, [])
        assert record.draw_height < r.net.height < record.assignment_deadline
        r.skip_to(record.assignment_deadline + 2)
        record = await r.reached(task_id, "closed")
        assert (record.outcome, record.fault, record.finished) == ("passed_over", None, True)


@pytest.mark.parametrize("fault", ["relay_drops", "relay_not_offered"])
@in_a_loop
async def test_we_send_it_ourselves_when_no_builder_relays(tiny_verifier, tmp_path, fault):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        for builder in r.net.builders:
            builder.faults = BuilderFaults(**{fault: True})
        seen = await r.finished(r.assign())
        assert seen.conduct == Conduct.REVEALED
        assert "transaction" in seen.commit_routes & seen.reveal_routes


@in_a_loop
async def test_values_served_only_in_the_reveal_phase_are_compared(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        for builder in r.net.builders:
            builder.faults.values_at_reveal = True
        task_id = r.assign()
        assert (await r.finished(task_id)).conduct == Conduct.REVEALED
        record = r.record(task_id)
        assert (record.verdict, record.uncompared, record.assessment is None) == ("PASS", None, False)


@in_a_loop
async def test_a_task_with_an_empty_prompt_is_revealed_with_its_first_position_missing(
    tiny_verifier, tmp_path
):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        seen = await r.finished(r.assign(r.greedy_task(prompt=b"")))
        assert (seen.conduct, seen.summary.missing_compared_count) == (Conduct.REVEALED, 1)


@in_a_loop
async def test_round_two_is_served_and_paid(tiny_verifier, tmp_path):
    windows = {f"challenge_{name}_window_blocks": 150 for name in ("open", "commit", "reveal")}
    async with rig(tiny_verifier, tmp_path, **SOON_SETTLED, **windows) as r:
        task_id = r.net.submit(r.task(), [r.net.add_peer().address for _ in range(3)])
        await r.net.closed(task_id)
        r.net.challenge(task_id, [r.address, *(peer.address for peer in r.peers)])
        seen, record = await r.finished(task_id, 2), await r.settled(task_id, 2)
        assert (seen.conduct, record.outcome) == (Conduct.REVEALED, "revealed")
        assert record.paid == seen.pay > 0


@in_a_loop
async def test_duties_cross_a_key_rotation_at_each_step(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG, start=False) as r:
        old, new = r.keys[0], SigningKey()
        r.keys.append(new)
        r.net.fund(new.address)
        await r.start()
        await r.ready()
        committed, compared = r.assign(delay=600), r.assign(delay=300)
        await r.reached(committed, "committed"), await r.reached(compared, "committed")
        for builder in r.net.builders:
            builder.faults.relay_drops = True
        r.net.chain.hub.accounts[old.address].balance = 0  # so no rescue lands
        r.net.step(300)
        scored, selected = r.assign(), r.assign(withheld=["output"])
        await r.reached(scored, "scored"), await r.reached(compared, "compared")
        await r.reached(selected, "selected")

        r.net.rotate(r.address, new.public_key, at=r.net.height + 3)
        await until(lambda: r.node.services.identity.nonce == 2)
        r.net.withhold(selected)
        r.net.step(300)
        for task_id, commit_key in ((committed, old), (compared, old), (scored, new), (selected, new)):
            assert (await r.finished(task_id)).conduct == Conduct.REVEALED
            folder = r.record(task_id).receipt_folder(r.settings.state_dir)
            signatures = read_receipt(folder).signatures
            assert signatures.commit.is_signed_by(commit_key.public_key)
            assert signatures.reveal.is_signed_by(new.public_key)
            assert audit(str(folder), Sources()).ok


@in_a_loop
async def test_a_commit_that_the_journal_lacks_stops_new_hands_and_counts_until_it_settles(
    tiny_verifier, tmp_path
):
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=300, reveal_window_blocks=10) as r:
        task_id = r.assign(peers=("vote", "silent"))
        await r.reached(task_id, "committed")
        await r.stop()
        r.settings = r.settings.model_copy(update={"state_dir": tmp_path / "empty"})
        for _ in range(2):
            await r.stop()
            await r.start()
            await until(lambda: "foreign_commit" in r.node.fitness.obstacles())
            record = await r.reached(task_id, "closed")
            assert (record.outcome, record.at_risk, record.may_jail(r.net.height)) == ("foreign", False, True)
        r.net.step(320)
        record = await r.settled(task_id)
        assert (record.outcome, record.fault) == ("foreign", "no_reveal")
        assert record.may_jail(record.settled_height - 1) and not record.may_jail(record.settled_height)


@in_a_loop
async def test_evidence_that_the_chain_accepts_against_our_reveal_counts_as_a_fault(tiny_verifier, tmp_path):
    async def accepted(task_id, verify_round, operator):
        return [object()] if operator == r.address else []

    async with rig(tiny_verifier, tmp_path, **SOON_SETTLED) as r:
        await r.finished(task_id := r.assign())
        assert not r.record(task_id).may_jail(r.net.height)
        r.node.services.chain.value_evidence = accepted
        record = await r.settled(task_id)
        assert (record.outcome, record.fault) == ("revealed", "contradiction")


@in_a_loop
async def test_evidence_and_rows_are_pruned_in_their_time_unless_the_chain_passed_a_forgery(
    tiny_verifier, tmp_path, caplog
):
    params = SOON_SETTLED | {"max_evidence_retention_blocks": 300, "firm_seconds": 0.2}
    async with rig(tiny_verifier, tmp_path, **params) as r:
        services, state = r.node.services, r.settings.state_dir
        honest_id, forged_id = (
            r.assign(r.greedy_task()),
            r.assign(r.greedy_task(ordered=b"quite another question")),
        )
        await r.finished(honest_id), await r.finished(forged_id)
        (alert,) = await until(lambda: events(caplog, "the chain passed a Task that our assessment rejects"))
        assert (alert["task_id"], "prompt" in alert["failed"]) == (forged_id.hex(), True)
        assert alert["challenge_deadline"] == r.net.chain.round(forged_id, 1).closed_height + 100

        honest, forged = await r.settled(honest_id), await r.settled(forged_id)
        await prune(services)
        assert honest.task_folder(state).exists()
        r.skip_to(max(honest.prune_at, forged.prune_at) + 2)
        await until(lambda: services.clock.is_past(max(honest.prune_at, forged.prune_at)))
        await prune(services)
        assert [path.name for path in honest.receipt_folder(state).iterdir()] == ["receipt.json"]
        assert list(state.glob("tasks/*")) == [forged.task_folder(state)]
        assert r.record(honest_id).pruned

        await r.finished(r.assign())
        earned, brief = services.journal.earned(), r.settings.duties.model_copy(update={"keep_days": 1e-9})
        await prune(replace(services, settings=r.settings.model_copy(update={"duties": brief})))
        assert (r.record(honest_id), r.record(forged_id).is_disputed) == (None, True)
        assert services.journal.earned() == earned and services.journal.has_revealed()
