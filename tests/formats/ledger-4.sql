-- A ledger as version 0.4 writes it. It must go on opening, so never edit it.
PRAGMA application_id = 1735423331;
BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'gpucoord','m001_first_tables','2026-12-26 07:28:39.450332+00:00');
INSERT INTO "_sqlite_migrations" VALUES(2,'gpucoord','m002_teams','2026-12-26 07:28:39.451840+00:00');
INSERT INTO "_sqlite_migrations" VALUES(3,'gpucoord','m003_queue','2026-12-26 07:28:39.453356+00:00');
INSERT INTO "_sqlite_migrations" VALUES(4,'gpucoord','m004_messages','2026-12-26 07:28:39.454663+00:00');
CREATE TABLE alarms (subject TEXT PRIMARY KEY, since REAL NOT NULL, people TEXT NOT NULL);
INSERT INTO "alarms" VALUES('a:',1000000004.0,'["ann", "root"]');
CREATE TABLE boosts (name TEXT PRIMARY KEY, until REAL NOT NULL, by TEXT NOT NULL, note TEXT);
CREATE TABLE drains (
            node TEXT NOT NULL,
            target TEXT NOT NULL,
            note TEXT NOT NULL,
            PRIMARY KEY (node, target)
        );
CREATE TABLE events (
            id INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            kind TEXT NOT NULL,
            lease_id INTEGER REFERENCES leases (id),
            node TEXT,
            detail TEXT
        );
INSERT INTO "events" VALUES(1,1000000000.0,'submitted',1,NULL,NULL);
INSERT INTO "events" VALUES(2,1000000000.0,'granted',1,'a',NULL);
INSERT INTO "events" VALUES(3,1000000000.0,'submitted',2,NULL,NULL);
INSERT INTO "events" VALUES(4,1000000000.0,'started',1,'a',NULL);
INSERT INTO "events" VALUES(5,1000000000.0,'granted',2,'a',NULL);
INSERT INTO "events" VALUES(6,1000000001.0,'failed',1,'a',NULL);
INSERT INTO "events" VALUES(7,1000000001.0,'started',2,'a',NULL);
CREATE TABLE hooks (
            destination TEXT PRIMARY KEY,
            problem TEXT,
            fix TEXT,
            failures INTEGER NOT NULL,
            lost INTEGER NOT NULL,
            not_before REAL NOT NULL,
            gone TEXT
        );
INSERT INTO "hooks" VALUES('hook 56b19bc609b1851a','HTTP 500','none',2,0,1000000060.0,NULL);
CREATE TABLE lease_gpus (
            lease_id INTEGER NOT NULL REFERENCES leases (id),
            position INTEGER NOT NULL,
            node TEXT NOT NULL,
            gpu_index INTEGER NOT NULL,
            uuid TEXT NOT NULL,
            held INTEGER NOT NULL,
            PRIMARY KEY (lease_id, position)
        );
INSERT INTO "lease_gpus" VALUES(1,0,'a',0,'GPU-a-0',0);
INSERT INTO "lease_gpus" VALUES(2,0,'a',1,'GPU-a-1',1);
CREATE TABLE leases (
            id INTEGER PRIMARY KEY,
            token TEXT NOT NULL UNIQUE,
            user TEXT NOT NULL,
            request TEXT NOT NULL,
            state TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            submitted_at REAL NOT NULL,
            started_at REAL,
            expires_at REAL,
            kept_until REAL,
            overtime INTEGER NOT NULL,
            ended_at REAL,
            exit_code INTEGER,
            signal INTEGER,
            reason TEXT
        , account TEXT NOT NULL DEFAULT '', reclaim TEXT, reclaim_at REAL, shown_up INTEGER NOT NULL DEFAULT 0, batch INTEGER);
INSERT INTO "leases" VALUES(1,'00000000000000000000000000000001','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": "train.py", "note": null, "preemptible": false, "start_at": null, "max_time": {}, "spared": false, "node_count": 1}','failed',1,1000000000.0,1000000000.0,NULL,NULL,0,1000000001.0,3,NULL,NULL,'ann',NULL,NULL,0,1);
INSERT INTO "leases" VALUES(2,'00000000000000000000000000000002','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": "train.py", "note": null, "preemptible": false, "start_at": null, "max_time": {}, "spared": false, "node_count": 1}','running',1,1000000000.0,1000000000.0,NULL,NULL,0,NULL,NULL,NULL,NULL,'ann',NULL,NULL,0,1);
CREATE TABLE logins (
            account TEXT NOT NULL REFERENCES members (account) ON DELETE CASCADE,
            node TEXT NOT NULL,
            name TEXT NOT NULL,
            problem TEXT,
            gate_version TEXT,
            PRIMARY KEY (account, node)
        );
CREATE TABLE mail (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            destination TEXT NOT NULL,
            topic TEXT NOT NULL,
            message TEXT,
            queued_at REAL NOT NULL,
            sent_at REAL
        );
INSERT INTO "mail" VALUES(1,'hook 56b19bc609b1851a','failed lease 1 None','{"event": "failed", "at": 1000000001.0, "to": ["ann"], "text": "ann''s lease 1 (train.py) failed after 1s, with exit code 3. Its log is on a", "command": "gpu logs 1", "deadline": null, "lease_id": 1, "batch": 1, "other": null, "node": "a", "gpus": [0], "alarms": [], "sweep": null, "is_posted": true, "is_kept": true, "id": "8b9e73b5c33e7352ae34ef18a9b1156a", "lease": {"id": "1", "user": "ann", "account": "ann", "state": "failed", "kind": "job", "name": "train.py", "note": null, "gpus": [{"node": "a", "index": 0, "uuid": "GPU-a-0"}], "gpu_count": 1, "time_s": null, "strict": false, "overtime": false, "preemptible": false, "max_time_s": {}, "submitted_at": "2001-09-09T01:46:40.000+00:00", "booked_at": null, "started_at": "2001-09-09T01:46:40.000+00:00", "expires_at": null, "stop_at": null, "ended_at": "2001-09-09T01:46:41.000+00:00", "exit_code": 3, "signal": null, "reason": null, "position": null, "tier": null, "eta": null, "reclaim": null, "reclaim_at": null, "gate_trouble": null, "incidents": []}}',1000000001.0,NULL);
INSERT INTO "mail" VALUES(2,'terminal ann','failed lease 1 None','{"event": "failed", "at": 1000000001.0, "to": ["ann"], "text": "ann''s lease 1 (train.py) failed after 1s, with exit code 3. Its log is on a", "command": "gpu logs 1", "deadline": null, "lease_id": 1, "batch": 1, "other": null, "node": "a", "gpus": [0], "alarms": [], "sweep": null, "is_posted": true, "is_kept": true, "id": "8b9e73b5c33e7352ae34ef18a9b1156a", "lease": null}',1000000001.0,NULL);
INSERT INTO "mail" VALUES(3,'script ann','failed lease 1 None','{"event": "failed", "at": 1000000001.0, "to": ["ann"], "text": "ann''s lease 1 (train.py) failed after 1s, with exit code 3. Its log is on a", "command": "gpu logs 1", "deadline": null, "lease_id": 1, "batch": 1, "other": null, "node": "a", "gpus": [0], "alarms": [], "sweep": null, "is_posted": true, "is_kept": true, "id": "8b9e73b5c33e7352ae34ef18a9b1156a", "lease": null}',1000000001.0,NULL);
INSERT INTO "mail" VALUES(4,'hook 56b19bc609b1851a','node_down a:','{"event": "node_down", "at": 1000000004.0, "to": ["ann", "root"], "text": "a is down, and its leases are kept: Connection refused", "command": "gpu doctor", "deadline": null, "lease_id": null, "batch": null, "other": null, "node": "a", "gpus": [], "alarms": ["a:"], "sweep": null, "is_posted": true, "is_kept": true, "id": "8caf20905df00dc316a1fac34c5dd574", "lease": null}',1000000034.0,NULL);
INSERT INTO "mail" VALUES(5,'terminal ann','node_down a:','{"event": "node_down", "at": 1000000004.0, "to": ["ann", "root"], "text": "a is down, and its leases are kept: Connection refused", "command": "gpu doctor", "deadline": null, "lease_id": null, "batch": null, "other": null, "node": "a", "gpus": [], "alarms": ["a:"], "sweep": null, "is_posted": true, "is_kept": true, "id": "8caf20905df00dc316a1fac34c5dd574", "lease": null}',1000000034.0,NULL);
INSERT INTO "mail" VALUES(6,'script ann','node_down a:','{"event": "node_down", "at": 1000000004.0, "to": ["ann", "root"], "text": "a is down, and its leases are kept: Connection refused", "command": "gpu doctor", "deadline": null, "lease_id": null, "batch": null, "other": null, "node": "a", "gpus": [], "alarms": ["a:"], "sweep": null, "is_posted": true, "is_kept": true, "id": "8caf20905df00dc316a1fac34c5dd574", "lease": null}',1000000034.0,NULL);
INSERT INTO "mail" VALUES(7,'terminal root','node_down a:','{"event": "node_down", "at": 1000000004.0, "to": ["ann", "root"], "text": "a is down, and its leases are kept: Connection refused", "command": "gpu doctor", "deadline": null, "lease_id": null, "batch": null, "other": null, "node": "a", "gpus": [], "alarms": ["a:"], "sweep": null, "is_posted": true, "is_kept": true, "id": "8caf20905df00dc316a1fac34c5dd574", "lease": null}',1000000034.0,NULL);
INSERT INTO "mail" VALUES(8,'script root','node_down a:','{"event": "node_down", "at": 1000000004.0, "to": ["ann", "root"], "text": "a is down, and its leases are kept: Connection refused", "command": "gpu doctor", "deadline": null, "lease_id": null, "batch": null, "other": null, "node": "a", "gpus": [], "alarms": ["a:"], "sweep": null, "is_posted": true, "is_kept": true, "id": "8caf20905df00dc316a1fac34c5dd574", "lease": null}',1000000034.0,NULL);
CREATE TABLE members (account TEXT PRIMARY KEY);
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "meta" VALUES('id','b40830133491a61c');
INSERT INTO "meta" VALUES('host','here');
CREATE TABLE nodes (name TEXT PRIMARY KEY, spec TEXT NOT NULL, boot_id TEXT, gpus TEXT NOT NULL);
CREATE TABLE outbox (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            node TEXT NOT NULL,
            verb TEXT NOT NULL,
            token TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            args TEXT NOT NULL
        , account TEXT);
INSERT INTO "outbox" VALUES(1,'a','start','00000000000000000000000000000001',1,'{"lease": 1, "shell": false, "indexes": [0], "uuids": ["GPU-a-0"], "stop_at": null, "kill_after": 60.0}','ann');
INSERT INTO "outbox" VALUES(2,'a','start','00000000000000000000000000000002',1,'{"lease": 2, "shell": false, "indexes": [1], "uuids": ["GPU-a-1"], "stop_at": null, "kill_after": 60.0}','ann');
CREATE TABLE usage (
            owner TEXT NOT NULL,
            gpus REAL NOT NULL,
            started_at REAL NOT NULL,
            ended_at REAL NOT NULL,
            rate REAL NOT NULL,
            lease_id INTEGER REFERENCES leases (id),
            attempt INTEGER,
            node TEXT
        );
CREATE UNIQUE INDEX "idx__sqlite_migrations_migration_set_name"
    ON "_sqlite_migrations" ("migration_set", "name");
CREATE INDEX leases_by_end ON leases (ended_at);
CREATE UNIQUE INDEX one_gpu_one_holder ON lease_gpus (uuid) WHERE held;
CREATE TRIGGER events_stay BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
CREATE TRIGGER events_stand BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
CREATE INDEX leases_by_owner ON leases (account, user, ended_at);
CREATE INDEX events_by_lease ON events (lease_id);
CREATE INDEX usage_by_end ON usage (ended_at);
CREATE INDEX usage_by_lease ON usage (lease_id);
CREATE INDEX leases_by_batch ON leases (batch);
CREATE UNIQUE INDEX mail_waiting ON mail (destination, topic) WHERE sent_at IS NULL;
CREATE INDEX mail_in_order ON mail (destination, sent_at, id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('outbox',2);
INSERT INTO "sqlite_sequence" VALUES('mail',8);
COMMIT;
