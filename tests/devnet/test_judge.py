"""The soak's judge and its watch on evidence. Scripted Verifiers stand in for the nodes."""

import pytest

from support.devnet import World
from verifier.devnet.peers import Script
from verifier.devnet.soak.judge import Case, Mark
from verifier.devnet.soak.retention import Retention
from verifier.devnet.soak.tasks import Sort
from verifier.protocol.judgment import Verdict

VOTE, REJECT, REPORT, SILENT = Script(), Script(vote=Verdict.REJECT), Script("report"), Script("silent")
LATE_VOTE, NO_REVEAL, NARROW = Script(delay=15), Script("commit", delay=15), Script("report", names=(0,))


@pytest.mark.parametrize(
    ("sort", "node", "peers", "mark"),
    [
        (Sort.HONEST, VOTE, (VOTE, SILENT), Mark.RIGHT),
        (Sort.OTHER_VALUES, REJECT, (VOTE, VOTE), Mark.RIGHT),
        (Sort.UNSERVED, REPORT, (REPORT, VOTE), Mark.RIGHT),
        (Sort.NOT_THE_DECODE, LATE_VOTE, (VOTE, SILENT), Mark.RIGHT),
        (Sort.HONEST, VOTE, (SILENT, SILENT), Mark.UNSAVABLE),
        (Sort.HONEST, VOTE, (REPORT, SILENT), Mark.UNSAVABLE),
        (Sort.HONEST, NARROW, (REPORT, REPORT), Mark.RIGHT),
        (Sort.UNSERVED, REPORT, (VOTE, VOTE), Mark.UNSAVABLE),
        (Sort.NO_VALUES, NO_REVEAL, (VOTE, REJECT), Mark.UNSAVABLE),
        (Sort.HONEST, SILENT, (VOTE, SILENT), Mark.MISSED),
        (Sort.HONEST, NO_REVEAL, (VOTE, VOTE), Mark.MISSED),
        (Sort.NO_VALUES, NO_REVEAL, (VOTE, VOTE), Mark.MISSED),
        (Sort.OUTSIDE_VOCABULARY, REPORT, (VOTE, SILENT), Mark.MISSED),
        (Sort.HONEST, SILENT, (SILENT, SILENT), Mark.WRONG),
        (Sort.HONEST, REJECT, (REJECT, REJECT), Mark.WRONG),
        (Sort.OTHER_VALUES, VOTE, (VOTE, VOTE), Mark.WRONG),
        (Sort.HONEST, REPORT, (REPORT, VOTE), Mark.WRONG),
        (Sort.HONEST, REPORT, (REPORT, REPORT), Mark.WRONG),
        (Sort.UNSERVED, NARROW, (REPORT, REPORT), Mark.WRONG),
        (Sort.UNSERVED, LATE_VOTE, (VOTE, VOTE), Mark.WRONG),
        (Sort.NOT_THE_DECODE, VOTE, (LATE_VOTE, LATE_VOTE), Mark.WRONG),
        (Sort.NOT_THE_DECODE, LATE_VOTE, (VOTE, REPORT), Mark.WRONG),
        (Sort.MALFORMED_VALUES, Script(vote=Verdict.REJECT, delay=15), (VOTE, VOTE), Mark.WRONG),
    ],
)
def test_a_duty_is_marked_by_what_its_task_and_peers_called_for(sort, node, peers, mark):
    world = World(node, *peers)
    case = Case(world.finish(world.assign()), sort, dict(zip(world.names[1:], peers, strict=True)))
    found, reason = case.judge(world.names[0])
    assert (found, bool(reason)) == (mark, mark in (Mark.MISSED, Mark.WRONG))


def test_nodes_that_all_fall_silent_do_not_excuse_each_other():
    world = World(SILENT, SILENT, SILENT)
    case = Case(world.finish(world.assign()), Sort.HONEST, {})
    assert [case.judge(name)[0] for name in world.names] == [Mark.MISSED] * 3


@pytest.mark.parametrize("name", ["receipts/{}/values.safetensors", "tasks/{}/task.json"])
@pytest.mark.parametrize(("blocks_early", "lost"), [(1, 1), (0, 0)])
def test_evidence_counts_as_lost_only_if_it_goes_inside_its_retention(tmp_path, name, blocks_early, lost):
    world = World(VOTE, VOTE, VOTE, max_evidence_retention_blocks=5)
    retention, round_ = Retention(world.chain, {world.names[0]: tmp_path}), world.assign()
    duty = f"{round_.facts.task_id.hex()}-1"
    for kept in ("receipts/{}/receipt.json", "receipts/{}/values.safetensors", "tasks/{}/task.json"):
        (path := tmp_path / kept.format(duty)).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    world.settle(round_)
    retention.look()
    world.step(5 - blocks_early)
    (tmp_path / name.format(duty)).unlink()
    world.step(5)
    retention.close()
    assert (retention.checked, len(retention.lost)) == (1, lost)
