"""Bringing a journal's tables to the current version, in one transaction."""

import sqlite3
from pathlib import Path

from verifier.protocol.messages import builder_bitmap

VERSION = 2

_SET_ASIDE_1 = """
DROP INDEX open_duties; DROP INDEX retained_duties; DROP TRIGGER signed_once;
ALTER TABLE duties RENAME TO duties_1;
"""
_KEPT_FROM_1 = """
rowid, task_id, verify_round, step, outcome, worker, tokens, reserved_bytes, handraise, assignment_deadline,
facts, builders, selected, selected_height, commit_deadline, salt, value_root, stack, signed_commit,
reveal_deadline, signed_reveal, verdict, assessment, round_verdict, in_cluster, prune_at, pruned
"""
_STEPS = "FROM steps WHERE task_id = old.task_id AND verify_round = old.verify_round"
# Version 1 named every Builder in a report, and left a duty alone once its Task was final.
_COPY_FROM_1 = f"""
INSERT INTO duties ({_KEPT_FROM_1}, report, report_height, commit_height, reveal_height, fault, finished_at)
SELECT {_KEPT_FROM_1},
    CASE WHEN reported THEN every_builder(json_array_length(builders)) END,
    CASE WHEN outcome = 'excused' THEN (SELECT max(height) {_STEPS} AND step = 'reported') END,
    (SELECT max(height) {_STEPS} AND step = 'committed'),
    (SELECT max(height) {_STEPS} AND step = 'revealed'),
    CASE WHEN outcome = 'missed' AND signed_commit IS NULL THEN 'miss'
         WHEN outcome IN ('missed', 'foreign') THEN 'no_reveal' END,
    CASE WHEN pruned OR prune_at IS NOT NULL THEN (SELECT coalesce(max(time), 0) {_STEPS}) END
FROM duties_1 AS old;
DROP TABLE duties_1;
"""


def upgrade(connection: sqlite3.Connection, version: int) -> None:
    """Version 0 is an empty file."""
    if version == VERSION:
        return
    script = Path(__file__).with_name("schema.sql").read_text()
    if version == 1:
        connection.create_function("every_builder", 1, lambda count: builder_bitmap(range(count), count))
        script = _SET_ASIDE_1 + script + _COPY_FROM_1
    connection.executescript(f"BEGIN; {script} PRAGMA user_version = {VERSION}; COMMIT;")
