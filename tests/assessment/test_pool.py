import math
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from verifier.task.assessment.pool import WorkerRecord
from verifier.task.assessment.record import REQUIRED, Assessment, Decision, Finding, Grade, Status

NAMES = [name for names in REQUIRED.values() for name in names]


def task(evidence=None, decision=Decision.APPROVED, **rest):
    fields = {"calibrated": True, "sampling_evidence": evidence} | rest
    return Assessment(grade=Grade.E3, decision=decision, findings=(), **fields)


def pooled(tasks, record=None):
    return reduce(WorkerRecord.with_task, tasks, record or WorkerRecord())


@given(st.dictionaries(st.sampled_from(NAMES), st.sampled_from([*Status, None]), max_size=3))
def test_nothing_is_approved_below_e3_and_each_grade_includes_those_below(faults):
    outcomes = dict.fromkeys(NAMES, Status.PASS) | faults
    assessment = Assessment.of(Finding(id=id, status=s, message="") for id, s in outcomes.items() if s)
    for grade, names in REQUIRED.items():
        assert assessment.grade < grade or all(outcomes[name] == Status.PASS for name in names)
    assert assessment.decision != Decision.APPROVED or assessment.grade >= Grade.E3
    assert (assessment.decision == Decision.REJECTED) == (Status.FAIL in outcomes.values())


def test_honest_workers_are_rarely_rejected_although_looked_at_after_every_task():
    random = np.random.default_rng(0)
    lives = random.normal(-0.5, 1, (300, 60))  # log e-values whose factors have expectation exactly 1
    assert sum(pooled(map(task, life)).convicted for life in lives) <= 4


def test_a_long_honest_past_does_not_cover_a_change():
    record = pooled([task(-1.0)] * 5000)
    assert record.decision == "approved"
    assert pooled([task(2.0)] * 12, record).decision == "rejected"


@pytest.mark.parametrize("lone", [task(1e9), task(decision=Decision.REJECTED), task(1e9, Decision.REJECTED)])
def test_one_task_does_not_convict(lone):
    assert pooled([lone]).decision != "rejected"
    assert pooled([lone, lone]).decision == "rejected"


def test_later_good_conduct_does_not_undo_a_conviction():
    assert pooled([task(5.0)] * 2 + [task(-5.0)] * 50).decision == "rejected"


def test_rare_false_rejections_do_not_add_up():
    assert pooled(([task()] * 499 + [task(decision=Decision.REJECTED)]) * 10).decision == "approved"


def test_a_seeded_answer_given_again_is_no_new_evidence():
    record = pooled([task(1.0, draw="ab12cd34")] * 30)
    assert (record.tasks, record.sampled, record.decision) == (30, 1, "approved")


def test_without_fitted_bounds_pooled_evidence_only_asks_for_review():
    assert pooled([task(5.0, calibrated=False)] * 8).decision == "needs_review"


def test_sampling_too_cold_only_asks_for_review():
    assert pooled([task(-1.0, variety_evidence=5.0)] * 8).decision == "needs_review"


def test_the_record_survives_json_and_stays_small():
    record = pooled(task(math.sin(n) - 1, draw=f"{n:08x}") for n in range(1000))
    assert WorkerRecord.model_validate_json(record.model_dump_json()) == record
    assert len(record.model_dump_json()) < 2048
    assert WorkerRecord().decision == "needs_review"
