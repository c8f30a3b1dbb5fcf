"""What a release stored opens whole in every later one. Never regenerate these files: add a version."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from verifier.audit.run import Sources, audit
from verifier.node.journal.store import OWN_VALUES, WORKER_VALUES, Journal
from verifier.node.journal.views import board
from verifier.protocol.facts import TaskFacts
from verifier.protocol.messages import VerifyCommit, result_commitment
from verifier.protocol.values import verifier_value_root
from verifier.task.assessment.pool import WorkerRecord
from verifier.task.checks import open_task
from verifier.task.folder import read_task, task_profile
from verifier.task.receipt import unpack_values

pytestmark = pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("version-*")), ids=lambda p: p.name
)


def test_the_task_folder_and_its_profile_pass_their_checks(stored):
    profile = task_profile(stored / "task", {}).profile
    tokens, _ = open_task(read_task(stored / "task", profile), profile)
    assert tokens.generated.tolist() == [40, 41, 42]


def test_the_receipt_passes_its_audit(stored):
    assert audit(str(stored / "receipt"), Sources(task=stored / "task"), strict=True).ok


def test_the_journals_open_duty_can_still_be_revealed(stored, tmp_path):
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as connection:
        connection.executescript((stored / "journal.sql").read_text())
    with Journal(tmp_path) as journal:
        (duty,) = journal.open_duties()
        ours, theirs = (unpack_values(journal.blob(duty, name), name) for name in (OWN_VALUES, WORKER_VALUES))
    commit = VerifyCommit.model_validate_json(duty.signed_commit)
    scope = TaskFacts.model_validate_json(duty.facts).verifier_scope(commit.verifier_operator_address)
    assert result_commitment(scope, verifier_value_root(scope, ours), duty.salt) == commit.commit_hash
    assert len(theirs) == len(ours)
    assert [WorkerRecord(**worker["record"]).tasks for worker in board(tmp_path, 9)["workers"]] == [1, 1]
