"""A real node's duties on the devnet, judged by what the chain saw."""

import json
import logging
import sqlite3

import pytest

from support.node import in_a_loop, rig
from verifier.devnet.chain.state import Conduct
from verifier.devnet.faults import BuilderFaults
from verifier.devnet.soak.tasks import Sort
from verifier.node.journal import views
from verifier.node.journal.record import DutyRecord
from verifier.task.receipt import read_receipt

REPORT, VOTE, SPLIT = ("report", "report"), ("vote", "vote"), ("vote", "report")
LONG = {"commit_window_blocks": 2000, "reveal_window_blocks": 2000}  # where no test waits for a deadline
SHORT = {"block_seconds": 0.06, "commit_window_blocks": 75}


@in_a_loop
async def test_a_duty_is_revealed_and_leaves_a_receipt_and_no_secret_in_the_log(
    tiny_verifier, tmp_path, caplog
):
    caplog.set_level(logging.DEBUG, "verifier")
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = r.assign()
        seen = await r.finished(task_id)
        status, state = r.status(task_id), r.settings.state_dir
        assert (seen.conduct, "finalize" in seen.reveal_routes) == (Conduct.REVEALED, True)
        assert (status["outcome"], status["verdict"], status["in_cluster"]) == ("revealed", "PASS", True)
        folder = DutyRecord(task_id.hex(), 1, "").receipt_folder(state)
        receipt = read_receipt(folder)
        assert receipt.signatures.commit == seen.first_seen["commit"]
        assert receipt.assessment and not receipt.placeholder
        assert views.board(state, 5)["workers"][0]["tasks"] == 1
        logged = "".join(f"{record.getMessage()}{getattr(record, 'fields', '')}" for record in caplog.records)
        assert receipt.salt.hex() not in logged + json.dumps(status)
        assert {path.stat().st_mode & 0o077 for path in state.rglob("*") if path.is_file()} == {0}


@in_a_loop
async def test_each_row_of_when_data_is_bad(tiny_verifier, tmp_path):
    excused, revealed = Conduct.EXCUSED, Conduct.REVEALED
    async with rig(tiny_verifier, tmp_path, **SHORT) as r:
        cases = {
            "no output, peers report": (r.assign(peers=REPORT, withheld=["output"]), excused),
            "no tokens, peers report": (r.assign(peers=REPORT, withheld=["tokens"]), excused),
            "no output, peers commit": (r.assign(withheld=["output"]), Conduct.UNEXCUSED),
            "bad id, peers report": (r.assign(Sort.OUTSIDE_VOCABULARY, REPORT), excused),
            "bad id, peers commit": (r.assign(Sort.OUTSIDE_VOCABULARY), Conduct.UNEXCUSED),
            "not the decode, peers report": (r.assign(Sort.NOT_THE_DECODE, REPORT), excused),
            "not the decode, peers split": (r.assign(Sort.NOT_THE_DECODE, SPLIT), excused),
            "not the decode, peers commit": (r.assign(Sort.NOT_THE_DECODE), revealed),
            "not the decode, peers commit after our report": (
                r.assign(Sort.NOT_THE_DECODE, delay=56),
                revealed,
            ),
            "malformed values, peers report": (r.assign(Sort.MALFORMED_VALUES, REPORT), excused),
            "no values, peers report": (r.assign(peers=REPORT, withheld=["values"]), excused),
            "no input": (r.assign(withheld=["input"]), revealed),
            "hostile values": (r.assign(Sort.HOSTILE_VALUES), revealed),
            "empty prompt": (r.assign(Sort.NO_PROMPT), revealed),
        }
        conducts = {name: (await r.finished(task_id)).conduct for name, (task_id, _) in cases.items()}
        assert conducts == {name: expected for name, (_, expected) in cases.items()}
        outcomes = {excused: "excused", revealed: "revealed", Conduct.UNEXCUSED: "missed"}
        assert all(r.status(task_id)["outcome"] == outcomes[expected] for task_id, expected in cases.values())


@in_a_loop
async def test_data_that_comes_after_our_report_is_committed_unless_the_report_is_confirmed(
    tiny_verifier, tmp_path
):
    async with rig(tiny_verifier, tmp_path, **SHORT | {"commit_window_blocks": 100}) as r:
        unconfirmed, confirmed = (r.assign(peers=peers, withheld=["output"]) for peers in (VOTE, SPLIT))
        for task_id in (unconfirmed, confirmed):
            await r.until(lambda task_id=task_id: r.step(task_id) == "reported")
            r.net.withhold(task_id)
        assert (await r.finished(unconfirmed)).conduct == Conduct.REVEALED
        assert (await r.finished(confirmed)).conduct == Conduct.EXCUSED


@in_a_loop
async def test_values_served_only_in_the_reveal_phase_are_compared_and_none_are_invented(
    tiny_verifier, tmp_path
):
    async with rig(tiny_verifier, tmp_path, **SHORT, reveal_window_blocks=50) as r:
        for builder in r.net.builders:
            builder.faults.values_at_reveal = True
        late, never = r.assign(), r.assign(withheld=["values"])
        assert (await r.finished(late)).conduct == Conduct.REVEALED
        assert r.status(late)["verdict"] == "PASS"
        seen = await r.finished(never)
        assert seen.commit_height and not seen.reveal_routes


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
async def test_one_good_builder_of_three_is_enough(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        for fault in ("down", "truncating", "corrupting", "endless", "endless_metadata", "delay_seconds"):
            for builder in r.net.builders[:2]:
                builder.faults = BuilderFaults(**{fault: 1})
            task_id = r.assign()
            assert (await r.net.closed(task_id)).conduct(r.address) == Conduct.REVEALED, fault


@in_a_loop
async def test_an_engine_fault_is_retried_and_never_reported(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, commit_window_blocks=80) as r:
        r.engine.faults = 2
        assert (await r.finished(r.assign())).conduct == Conduct.REVEALED
        r.engine.faults = 10**6
        seen = await r.finished(r.assign())
        assert (seen.conduct, seen.report_height, seen.commit_routes) == (Conduct.MISSED, None, set())
        assert len(r.node.admission.misses) == 1


@in_a_loop
async def test_a_restart_reveals_the_stored_commit_with_no_model_and_no_builder(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = r.assign(peers=("vote", "silent"))
        await r.until(lambda: r.step(task_id) == "committed")
        await r.stop()
        r.engine.faults = 10**6
        for builder in r.net.builders:
            builder.faults.down = True
        r.net.step(2000)
        await r.start()
        await r.until(lambda: r.step(task_id) == "revealed")
        seen = r.net.ledger.duty(task_id, r.address)
        assert (seen.reveal_routes - {"simulate"}, seen.conflicts) == ({"transaction"}, set())
        with pytest.raises(sqlite3.IntegrityError, match="cannot change"):
            r.node.services.journal.update(DutyRecord(task_id.hex(), 1, ""), {"salt": bytes(32)})


@in_a_loop
async def test_an_outage_of_the_chain_loses_nothing(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = r.assign(delay=20)
        await r.until(lambda: r.step(task_id))
        r.net.faults.endpoints_down = {0, 1}
        await r.net.blocks(30)
        r.net.faults.endpoints_down = {0}
        assert (await r.finished(task_id)).conduct == Conduct.REVEALED


@in_a_loop
async def test_round_two_is_served_when_selected(tiny_verifier, tmp_path):
    windows = {f"challenge_{name}_window_blocks": 2000 for name in ("open", "commit", "reveal")}
    async with rig(tiny_verifier, tmp_path, **LONG, **windows) as r:
        task_id = r.net.submit(r.task(), [r.net.add_peer().address for _ in range(3)])
        await r.net.closed(task_id)
        r.net.challenge(task_id, [r.address, *(peer.address for peer in r.peers)])
        seen = await r.finished(task_id, 2)
        assert (seen.conduct, r.status(task_id)["verify_round"]) == (Conduct.REVEALED, 2)


@in_a_loop
async def test_a_commit_that_the_journal_lacks_stops_new_hands_for_good(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        task_id = r.assign(peers=("vote", "silent"))
        await r.until(lambda: r.step(task_id) == "committed")
        await r.stop()
        r.settings = r.settings.model_copy(update={"state_dir": tmp_path / "empty"})
        for _ in range(2):
            await r.start()
            await r.until(lambda: set(r.node.admission.obstacles()) == {"foreign_commit"})
            await r.stop()
        assert r.status(task_id)["outcome"] == "foreign"
        assert not r.net.ledger.duty(task_id, r.address).conflicts


@in_a_loop
async def test_task_data_is_pruned_after_retention_and_the_receipt_is_kept(tiny_verifier, tmp_path):
    async with rig(
        tiny_verifier, tmp_path, **LONG, challenge_open_window_blocks=500, block_seconds=0.02
    ) as r:
        await r.finished(r.assign())
        state = r.settings.state_dir
        assert list(state.glob("tasks/*/tokens/*")) and list(state.glob("receipts/*/values.safetensors"))
        r.net.step(2000)
        await r.until(lambda: not r.node.services.journal.retained(10**9))
        assert [path.name for path in (*state.glob("tasks/*"), *state.glob("receipts/*/*"))] == [
            "receipt.json"
        ]
