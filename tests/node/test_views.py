"""What `status` and `board` tell an operator."""

import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from verifier.cli.app import app
from verifier.errors import BadInput
from verifier.node.journal.record import DutyRecord, Outcome, Step
from verifier.node.journal.store import Journal
from verifier.node.journal.views import board, duty_status
from verifier.node.reporting.heartbeat import Heartbeat
from verifier.protocol.judgment import Verdict
from verifier.task.assessment.record import Assessment, Finding, Status

PAID = DutyRecord(
    "ab" * 32,
    1,
    Step.SETTLED,
    Outcome.REVEALED,
    worker="worker",
    verdict=Verdict.PASS,
    round_verdict="PASS",
    settled_height=90,
    paid=1234,
)


def shown(command, folder):
    result = CliRunner().invoke(app, [command, "--state-dir", str(folder)], catch_exceptions=False)
    return " ".join(result.stdout.split())


def beat(journal, age=0, **obstacles):
    heartbeat = Heartbeat(time=time.time(), obstacles=obstacles, denom="uusdc").model_dump_json()
    journal.set_meta(heartbeat=heartbeat, height=100, block_seconds=0.5, seen_at=time.time() - age)


@pytest.mark.parametrize("command", ["status", "board"])
def test_a_view_says_when_the_node_is_idle_stale_or_not_running(tmp_path, command):
    with Journal(tmp_path) as journal:
        journal.put(PAID, 10)
        beat(journal, age=-600)
        assert ("The node" in shown(command, tmp_path), "1,234 uusdc" in shown(command, tmp_path)) == (
            False,
            True,
        )
        beat(journal, age=-600, disk="the disk is too full")
        assert shown(command, tmp_path).startswith(
            "The node is running, but takes no new duty. disk the disk"
        )
        beat(journal, age=60, disk="the disk is too full")
        assert "its view is stale. This is as of block 100" in shown(command, tmp_path)
    text = shown(command, tmp_path)
    assert (text.startswith("The node is not running"), "too full" in text) == (True, False)


@pytest.mark.parametrize("command", ["status", "board"])
def test_a_task_that_the_chain_passed_and_we_reject_is_named_with_its_finding(tmp_path, command):
    finding = Finding(
        id="sampling", status=Status.FAIL, message="not draws\x1b[2J", statistic=31.5, reject_bound=20
    )
    disputed = replace(PAID, assessment=Assessment.of([finding]), challenge_deadline=100)
    with Journal(tmp_path) as journal:
        beat(journal)
        journal.put(disputed, 10)
        text = shown(command, tmp_path)
        assert "The chain passed Task abababababab, but our assessment rejects it." in text
        assert r"sampling: not draws\x1b[2J (31.5; above 20 is a rejection)" in text
        assert "until block 100" in text and "never pays" in text
        journal.set_meta(height=101)
        assert "challenge" not in shown(command, tmp_path)
        journal.write(replace(disputed, round_verdict="FAIL"))
        assert "The chain passed" not in shown(command, tmp_path)


def test_a_reveal_that_compared_nothing_never_reads_as_a_judgment(tmp_path):
    with Journal(tmp_path) as journal:
        journal.put(replace(PAID, verdict=Verdict.REJECT, uncompared="no Builder served the values"), 10)
    assert "Nothing was compared for Task abababababab: no Builder served" in shown("status", tmp_path)
    assert ("not compared" in shown("board", tmp_path), "REJECT" in shown("board", tmp_path)) == (True, False)


def test_the_boards_total_covers_duties_beyond_its_rows(tmp_path):
    with Journal(tmp_path) as journal:
        for task_id in ("ab" * 32, "cd" * 32):
            journal.put(replace(PAID, task_id=task_id), 10)
    view = board(tmp_path, 1)
    assert ([duty["paid"] for duty in view["duties"]], view["paid"]) == ([1234], 2468)


def test_with_no_duty_yet_status_still_says_why_the_node_is_idle(tmp_path):
    with Journal(tmp_path) as journal, pytest.raises(BadInput, match=r"no duty yet.*2 jailings"):
        beat(journal, jail="2 jailings")
        duty_status(tmp_path)


def test_a_short_prefix_finds_its_duty_and_an_ambiguous_one_says_so(tmp_path):
    with Journal(tmp_path) as journal:
        for task_id in ("ab" * 32, "ac" * 32):
            journal.put(DutyRecord(task_id, 1, Step.RAISED, assignment_deadline=30), height=10)
        assert duty_status(tmp_path, "AB")["next_deadline"]["blocks_left"] == 20
        assert duty_status(tmp_path)["task_id"] == "ac" * 32
    for prefix, cause in (("a", "several"), ("b", "no duty"), ("%", "hex digits")):
        with pytest.raises(BadInput, match=cause):
            duty_status(tmp_path, prefix)
