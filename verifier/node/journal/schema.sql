-- The journal, version 1. Ids are lowercase hex, messages are JSON, and times are Unix seconds.
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

CREATE TABLE duties (
    task_id TEXT NOT NULL,
    verify_round INTEGER NOT NULL,
    step TEXT NOT NULL,
    outcome TEXT,               -- NULL while the duty is open
    worker TEXT,
    tokens INTEGER NOT NULL,
    reserved_bytes INTEGER NOT NULL,
    assignment_deadline INTEGER,
    selected_height INTEGER,
    commit_deadline INTEGER,
    reveal_deadline INTEGER,
    handraise TEXT,
    facts TEXT,
    builders TEXT,
    selected TEXT,
    reported INTEGER NOT NULL,
    salt BLOB,
    value_root BLOB,
    signed_commit TEXT,
    stack TEXT,
    signed_reveal TEXT,
    verdict TEXT,
    assessment TEXT,
    round_verdict TEXT,
    in_cluster INTEGER,
    prune_at INTEGER,           -- known once the Task is final
    pruned INTEGER NOT NULL,
    UNIQUE (task_id, verify_round)
);
CREATE INDEX open_duties ON duties (outcome) WHERE outcome IS NULL;
CREATE INDEX retained_duties ON duties (prune_at) WHERE outcome IS NOT NULL AND NOT pruned;

-- The last defence against signing twice: what was stored for sending can never change.
CREATE TRIGGER signed_once BEFORE UPDATE ON duties
WHEN OLD.salt IS NOT NULL AND NEW.salt IS NOT OLD.salt
  OR OLD.value_root IS NOT NULL AND NEW.value_root IS NOT OLD.value_root
  OR OLD.signed_commit IS NOT NULL AND NEW.signed_commit IS NOT OLD.signed_commit
  OR OLD.signed_reveal IS NOT NULL AND NEW.signed_reveal IS NOT OLD.signed_reveal
BEGIN SELECT RAISE(ABORT, 'a stored commit or reveal cannot change'); END;

-- Both sides' values until the receipt holds them, our bundle, and the Builders' confirmations.
CREATE TABLE blobs (
    task_id TEXT NOT NULL,
    verify_round INTEGER NOT NULL,
    name TEXT NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (task_id, verify_round, name)
);

CREATE TABLE steps (
    id INTEGER PRIMARY KEY,
    task_id TEXT NOT NULL,
    verify_round INTEGER NOT NULL,
    step TEXT NOT NULL,
    time REAL NOT NULL,
    height INTEGER NOT NULL,
    detail TEXT NOT NULL
);
CREATE INDEX steps_of_duty ON steps (task_id, verify_round);

CREATE TABLE workers (address TEXT PRIMARY KEY, record TEXT NOT NULL, decision TEXT NOT NULL, tasks INTEGER NOT NULL);
-- A Task that we verify in both rounds still counts once in its Worker's record.
CREATE TABLE pooled (task_id TEXT PRIMARY KEY) WITHOUT ROWID;
