-- The journal, version 2. Ids are lowercase hex, messages are JSON, and times are Unix seconds.
CREATE TABLE IF NOT EXISTS meta (key TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;

-- One column for each field of DutyRecord, which says what they mean.
CREATE TABLE duties (
    task_id TEXT NOT NULL,
    verify_round INTEGER NOT NULL,
    step TEXT NOT NULL,
    outcome TEXT,
    worker TEXT,
    tokens INTEGER NOT NULL,
    reserved_bytes INTEGER NOT NULL,
    handraise TEXT,
    liability INTEGER NOT NULL DEFAULT 0,
    hand_until INTEGER,
    draw_height INTEGER,
    assignment_deadline INTEGER,
    facts TEXT,
    profile TEXT,
    builders TEXT,
    selected TEXT,
    selected_height INTEGER,
    commit_deadline INTEGER,
    verify_deadline INTEGER,
    unscorable TEXT,
    not_the_decode TEXT,
    values_refusal TEXT,
    report BLOB,
    report_height INTEGER,
    salt BLOB,
    value_root BLOB,
    stack TEXT,
    signed_commit TEXT,
    commit_public_key BLOB,
    commit_height INTEGER,
    uncompared TEXT,
    reveal_deadline INTEGER,
    signed_reveal TEXT,
    reveal_public_key BLOB,
    reveal_height INTEGER,
    verdict TEXT,
    assessment TEXT,
    round_verdict TEXT,
    in_cluster INTEGER,
    challenge_deadline INTEGER,
    fault TEXT,
    settled_height INTEGER,
    paid INTEGER,
    prune_at INTEGER,
    finished_at REAL,
    pruned INTEGER NOT NULL,
    UNIQUE (task_id, verify_round)
);
CREATE INDEX open_duties ON duties (outcome) WHERE outcome IS NULL;
CREATE INDEX finished_duties ON duties (finished_at);
CREATE INDEX settled_duties ON duties (settled_height, paid);
CREATE INDEX retained_duties ON duties (prune_at) WHERE NOT pruned;

-- The last defence against saying two things. Only the signature may change, when our key is rotated.
CREATE TRIGGER signed_once BEFORE UPDATE ON duties
WHEN OLD.salt IS NOT NULL AND NEW.salt IS NOT OLD.salt
  OR OLD.value_root IS NOT NULL AND NEW.value_root IS NOT OLD.value_root
  OR OLD.signed_commit IS NOT NULL
     AND json_extract(NEW.signed_commit, '$.commit_hash') IS NOT json_extract(OLD.signed_commit, '$.commit_hash')
  OR OLD.signed_reveal IS NOT NULL
     AND json_extract(NEW.signed_reveal, '$.metric_root') IS NOT json_extract(OLD.signed_reveal, '$.metric_root')
BEGIN SELECT RAISE(ABORT, 'a stored commit or reveal cannot change'); END;

-- Both sides' values until the receipt holds them, our bundle, and the Builders' confirmations.
CREATE TABLE IF NOT EXISTS blobs (
    task_id TEXT NOT NULL,
    verify_round INTEGER NOT NULL,
    name TEXT NOT NULL,
    data BLOB NOT NULL,
    UNIQUE (task_id, verify_round, name)
);

CREATE TABLE IF NOT EXISTS steps (
    id INTEGER PRIMARY KEY,
    task_id TEXT NOT NULL,
    verify_round INTEGER NOT NULL,
    step TEXT NOT NULL,
    time REAL NOT NULL,
    height INTEGER NOT NULL,
    detail TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS steps_of_duty ON steps (task_id, verify_round);

CREATE TABLE IF NOT EXISTS workers (address TEXT PRIMARY KEY, record TEXT NOT NULL, decision TEXT NOT NULL, tasks INTEGER NOT NULL);
-- A Task that we verify in both rounds still counts once in its Worker's record.
CREATE TABLE IF NOT EXISTS pooled (task_id TEXT PRIMARY KEY) WITHOUT ROWID;
