"""The journal's guards, on good disks and bad."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import fields, replace

import pytest

from verifier.errors import BadInput
from verifier.node.journal.database import open_for_reading
from verifier.node.journal.lock import is_locked
from verifier.node.journal.record import DutyRecord, Fault, Outcome, Passage, Step
from verifier.node.journal.store import Journal
from verifier.protocol.addresses import address_text
from verifier.protocol.messages import VerifyCommit
from verifier.protocol.signatures import SigningKey

COMMIT = VerifyCommit(
    chain_id="test-1",
    task_id=b"\xab" * 32,
    verify_round=1,
    verifier_operator_address=address_text(b"o" * 20),
    service_authorization_nonce=1,
    commit_hash=b"c" * 32,
    expiry_height=30,
).signed_with(SigningKey())
SCORED = DutyRecord("ab" * 32, 1, Step.SCORED, salt=b"s" * 32, value_root=b"r" * 32, signed_commit=COMMIT)


def test_one_process_at_a_time_and_no_newer_journal(tmp_path):
    with Journal(tmp_path):
        assert is_locked(tmp_path)
        with pytest.raises(BadInput, match="another process"):
            Journal(tmp_path)
    assert not is_locked(tmp_path)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    with pytest.raises(BadInput, match="version 99"):
        Journal(tmp_path)
    assert not is_locked(tmp_path)


def test_a_record_comes_back_typed_and_has_a_column_for_each_field(tmp_path):
    record = replace(SCORED, builders=("b", "a"), stack={"torch": "2"}, in_cluster=False, fault=Fault.MISS)
    with Journal(tmp_path) as journal:
        journal.put(record, 10)
        stored = journal.duty(*record.key)
    assert stored == record and stored.step is Step.SCORED and stored.in_cluster is False
    with closing(open_for_reading(tmp_path)) as connection:
        columns = [row["name"] for row in connection.execute("PRAGMA table_info(duties)")]
    assert columns == [field.name for field in fields(DutyRecord)]


@pytest.mark.parametrize(
    "change",
    [
        {"salt": bytes(32)},
        {"value_root": None},
        {"signed_commit": None},
        {"signed_commit": COMMIT.replace(commit_hash=bytes(32))},
    ],
)
def test_a_stored_commit_can_be_signed_again_but_never_changed(tmp_path, change):
    with Journal(tmp_path) as journal:
        journal.put(SCORED, 10)
        rotated = COMMIT.replace(service_authorization_nonce=2).signed_with(SigningKey())
        journal.write(replace(SCORED, signed_commit=rotated))
        with pytest.raises(sqlite3.IntegrityError, match="cannot change"):
            journal.write(replace(SCORED, **change))


def test_a_damaged_field_is_named(tmp_path):
    with Journal(tmp_path) as journal:
        journal.put(SCORED, 10)
    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as connection, connection:
        connection.execute("UPDATE duties SET facts = '{'")
    with Journal(tmp_path) as journal, pytest.raises(BadInput, match="facts of Task abab"):
        journal.open_duties()


def test_a_fault_counts_until_a_jail_count_that_shows_it(tmp_path):
    missed = replace(SCORED, step=Step.CLOSED, outcome=Outcome.MISSED, fault=Fault.NO_REVEAL)
    settled = replace(missed, task_id="cd" * 32, settled_height=50, finished_at=1.0)
    with Journal(tmp_path) as journal:
        for record in (missed, settled):
            journal.put(record, 10)
        for height, expected in ((49, {missed.key, settled.key}), (50, {missed.key})):
            assert {record.key for record in journal.unsettled(height) if record.may_jail(height)} == expected


def test_old_rows_go_but_not_the_totals_nor_the_newest_cursor(tmp_path):
    with Journal(tmp_path) as journal:
        for number, pruned in enumerate((True, False, True, True)):
            done = {"settled_height": 5, "paid": 10, "finished_at": number, "pruned": pruned}
            record = DutyRecord(f"{number:064x}", 1, Step.SETTLED, Outcome.REVEALED, **done)
            journal.write(record, [Passage(Step.REVEALED, time.time(), 1)], {"manifest": b"bytes"})
        assert [journal.forget(before) for before in (0, 2, 9, 9)] == [0, 1, 1, 0]
        assert [bool(journal.duty(f"{number:064x}", 1)) for number in range(4)] == [False, True, False, True]
        assert (journal.earned(), journal.has_revealed()) == (40, True)


WRITER = """
import os, signal, sys
from pathlib import Path
from verifier.node.journal.record import DutyRecord, Step
from verifier.node.journal.store import Journal
with Journal(Path(sys.argv[1])) as journal:
    journal.write(DutyRecord("ab" * 32, 1, Step.SCORED, salt=b"salt"), blobs={"own_values": b"values"})
    if sys.argv[2] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
"""
# The kernel refuses every write to a file, even root's, until the limit is lifted.
READER = """
import resource, sys
from pathlib import Path
from verifier.node.journal.store import DISK_ERRORS, Journal
from verifier.node.journal.database import open_for_reading
resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
with Journal(Path(sys.argv[1])) as journal:
    (duty,) = journal.open_duties()
    print(duty.salt, journal.blob(duty, "own_values"))
    print(open_for_reading(journal.state_dir).execute("SELECT count(*) FROM duties").fetchone()[0])
    try:
        journal.set_meta(height=1)
    except DISK_ERRORS:
        print(journal.problem)
    print(journal.hold_space(1, 0), len(journal.open_duties()))
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    journal.heal()
    print(journal.problem, len(journal.open_duties()))
"""


@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_it_opens_on_a_disk_that_takes_no_writes_and_heals_with_it(tmp_path, ending):
    wrote = subprocess.run([sys.executable, "-c", WRITER, tmp_path, ending], check=False)
    assert wrote.returncode == (-signal.SIGKILL if ending == "killed" else 0)
    assert (tmp_path / "journal.sqlite-wal").exists() == (ending == "killed")
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    read = subprocess.run(
        [sys.executable, "-c", READER, tmp_path], capture_output=True, text=True, env=environment
    )
    assert read.stdout.splitlines() == [
        "b'salt' b'values'",
        "1",
        "the journal cannot be written: disk I/O error",
        "False 1",
        "None 1",
    ], read.stderr
