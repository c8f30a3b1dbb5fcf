"""Journals and exports of version 1 open whole. That release wrote the files: never regenerate them."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.node import LONG, in_a_loop, rig
from verifier.audit.run import Sources, audit
from verifier.devnet.chain.state import Conduct
from verifier.node.journal import queries, upgrade
from verifier.node.journal.database import open_for_reading
from verifier.node.journal.store import OWN_VALUES, WORKER_VALUES, Journal
from verifier.node.journal.transfer import import_journal
from verifier.node.journal.views import board
from verifier.protocol.messages import result_commitment
from verifier.protocol.values import verifier_value_root
from verifier.task.assessment.pool import WorkerRecord
from verifier.task.receipt import unpack_values

EXPORT = Path(__file__).with_name("version-1") / "export"  # holds a duty at each step
OWNER = "trueopen-devnet-1", "trueopen1v9x8skdf7wmkl9arjq7hakzuzsl7y78e2g2twj"
DUMPS = sorted(Path(__file__).parents[1].glob("formats/version-*/journal.sql"))


def load_dump(state_dir, dump=DUMPS[0]):
    with closing(sqlite3.connect(state_dir / "journal.sqlite")) as connection:
        connection.executescript(dump.read_text())


def tables(state_dir):
    with closing(sqlite3.connect(state_dir / "journal.sqlite")) as connection:
        connection.row_factory = sqlite3.Row
        names = "duties", "blobs", "steps", "workers", "pooled", "meta"
        return {name: list(map(dict, connection.execute(f"SELECT * FROM {name}"))) for name in names}


def schema(state_dir):
    with closing(sqlite3.connect(state_dir / "journal.sqlite")) as connection:
        return set(connection.execute("SELECT type, name, tbl_name FROM sqlite_master WHERE sql IS NOT NULL"))


def test_an_export_with_a_duty_at_each_step_opens_with_nothing_lost(tmp_path):
    state = tmp_path / "state"
    assert import_journal(EXPORT, state, "version 1", *OWNER) == 7
    before = tables(state)
    with Journal(state) as journal, Journal(tmp_path / "new"):
        records = [journal.duty(row["task_id"], row["verify_round"]) for row in before["duties"]]
        assert not journal.has_revealed()  # an earlier wire proves nothing about this one
    after = tables(state)
    assert schema(state) == schema(tmp_path / "new")
    assert {**after, "duties": None} == {**before, "duties": None}
    for old, new in zip(before["duties"], after["duties"], strict=True):
        assert bool(old.pop("reported")) == (new["report"] == b"\x07")
        assert old.items() <= new.items()
    seen = [
        (one.outcome or one.step, one.fault, bool(one.commit_height), bool(one.reveal_height), one.finished)
        for one in records
    ]
    assert seen == [
        ("missed", "no_reveal", True, False, False),
        ("revealed", None, True, True, True),
        ("excused", None, False, False, False),
        ("revealed", None, True, True, False),
        ("committed", None, True, False, False),
        *((step, None, False, False, False) for step in ("reported", "selected")),
        ("compared", None, True, False, False),
        *((step, None, False, False, False) for step in ("scored", "raised")),
    ]
    assert audit(str(records[1].receipt_folder(state)), Sources()).ok


@pytest.mark.parametrize("dump", DUMPS, ids=lambda path: path.parent.name)
def test_each_versions_open_duty_can_still_be_revealed_and_written_again(tmp_path, dump):
    load_dump(tmp_path, dump)
    with Journal(tmp_path) as journal:
        (duty,) = journal.open_duties()
        ours, theirs = (unpack_values(journal.blob(duty, name), name) for name in (OWN_VALUES, WORKER_VALUES))
        journal.write(duty)
    scope = duty.facts.verifier_scope(duty.signed_commit.verifier_operator_address)
    assert (
        result_commitment(scope, verifier_value_root(scope, ours), duty.salt)
        == duty.signed_commit.commit_hash
    )
    assert len(theirs) == len(ours)
    assert [WorkerRecord(**worker["record"]).tasks for worker in board(tmp_path, 9)["workers"]] == [1, 1]


def test_a_reader_and_a_failed_upgrade_leave_the_file_as_it_was(tmp_path, monkeypatch):
    load_dump(tmp_path)
    before = tables(tmp_path)
    with closing(open_for_reading(tmp_path)) as connection:
        assert len(queries.unfinished(connection)) == 2
    monkeypatch.setattr(upgrade, "_COPY_FROM_1", f"{upgrade._COPY_FROM_1} SELECT * FROM nowhere;")
    with pytest.raises(Exception, match="nowhere"):
        Journal(tmp_path)
    assert tables(tmp_path) == before


def as_version_1(state_dir, target):
    """The same duties in version 1's tables, which hold no Profile, ticket, key or landing height."""
    stored = tables(state_dir)
    target.mkdir()
    load_dump(target)
    with closing(sqlite3.connect(target / "journal.sqlite")) as connection, connection:
        for table, rows in stored.items():
            columns = [row[1] for row in connection.execute(f"PRAGMA table_info({table})")]
            connection.execute(f"DELETE FROM {table}")
            for row in rows:
                if table == "duties":
                    facts = json.loads(row["facts"])
                    del facts["dispatch_ticket_hash"]
                    row |= {"reported": bool(row["report"]), "facts": json.dumps(facts)}
                marks = ", ".join("?" * len(columns))
                connection.execute(f"INSERT INTO {table} VALUES ({marks})", [row[name] for name in columns])


@in_a_loop
async def test_a_node_upgraded_with_duties_open_reveals_them(tiny_verifier, tmp_path):
    async with rig(tiny_verifier, tmp_path, **LONG) as r:
        committed, selected = r.assign(delay=400), r.assign(withheld=["output"])
        await r.reached(committed, "committed"), await r.reached(selected, "selected")
        await r.stop()
        as_version_1(r.settings.state_dir, tmp_path / "old")
        r.settings = r.settings.model_copy(update={"state_dir": tmp_path / "old"})
        r.net.withhold(selected)
        r.net.step(400)
        await r.start()
        for task_id in (committed, selected):
            assert (await r.finished(task_id)).conduct == Conduct.REVEALED
            assert audit(str(r.record(task_id).receipt_folder(tmp_path / "old")), Sources()).ok
