-- A ledger as version 0.3 writes it. It must go on opening, so never edit it.
PRAGMA application_id = 1735423331;
BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'gpucoord','m001_first_tables','2026-12-25 18:57:11.788150+00:00');
INSERT INTO "_sqlite_migrations" VALUES(2,'gpucoord','m002_teams','2026-12-25 18:57:11.790789+00:00');
INSERT INTO "_sqlite_migrations" VALUES(3,'gpucoord','m003_queue','2026-12-25 18:57:11.799104+00:00');
CREATE TABLE boosts (name TEXT PRIMARY KEY, until REAL NOT NULL, by TEXT NOT NULL, note TEXT);
INSERT INTO "boosts" VALUES('bob',5000.0,'ann','deadline');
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
INSERT INTO "events" VALUES(1,100.0,'overtime_warning',1,'n1',NULL);
INSERT INTO "events" VALUES(2,100.0,'requeued',2,NULL,NULL);
INSERT INTO "events" VALUES(3,100.0,'submitted',3,NULL,NULL);
INSERT INTO "events" VALUES(4,100.0,'boosted',NULL,NULL,'bob by ann');
INSERT INTO "events" VALUES(5,100.0,'contention_began',NULL,NULL,NULL);
CREATE TABLE lease_gpus (
            lease_id INTEGER NOT NULL REFERENCES leases (id),
            position INTEGER NOT NULL,
            node TEXT NOT NULL,
            gpu_index INTEGER NOT NULL,
            uuid TEXT NOT NULL,
            held INTEGER NOT NULL,
            PRIMARY KEY (lease_id, position)
        );
INSERT INTO "lease_gpus" VALUES(1,0,'n1',0,'GPU-n1-0',1);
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
        , account TEXT NOT NULL DEFAULT '', reclaim TEXT, reclaim_at REAL, shown_up INTEGER NOT NULL DEFAULT 0);
INSERT INTO "leases" VALUES(1,'00000000000000000000000000000001','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": 60, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null, "preemptible": false, "start_at": null, "max_time": {"n1": 7200}, "spared": false, "node_count": 1}','running',1,0.0,0.0,60.0,NULL,1,NULL,NULL,NULL,NULL,'ann','overtime',1000.0,0);
INSERT INTO "leases" VALUES(2,'00000000000000000000000000000002','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null, "preemptible": true, "start_at": null, "max_time": {}, "spared": false, "node_count": 1}','queued',1,0.0,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'ann',NULL,NULL,0);
INSERT INTO "leases" VALUES(3,'00000000000000000000000000000003','bob','{"kind": "shell", "gpus": 2, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": "n1", "staged": [], "time_s": 3600, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null, "preemptible": false, "start_at": 90000, "max_time": {}, "spared": false, "node_count": 1}','queued',0,0.0,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'bob',NULL,NULL,0);
CREATE TABLE logins (
            account TEXT NOT NULL REFERENCES members (account) ON DELETE CASCADE,
            node TEXT NOT NULL,
            name TEXT NOT NULL,
            problem TEXT,
            gate_version TEXT,
            PRIMARY KEY (account, node)
        );
CREATE TABLE members (account TEXT PRIMARY KEY);
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "meta" VALUES('id','83ce654f65d8db7b');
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
INSERT INTO "usage" VALUES('ann',1.0,0.0,50.0,0.5,2,1,'n1');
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
DELETE FROM "sqlite_sequence";
COMMIT;
