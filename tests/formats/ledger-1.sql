-- A ledger as version 0.1 writes it. It must go on opening, so never edit it.
PRAGMA application_id = 1735423331;
BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'gpucoord','m001_first_tables','2026-12-25 13:52:37.932412+00:00');
CREATE TABLE drains (
            node TEXT NOT NULL,
            target TEXT NOT NULL,
            note TEXT NOT NULL,
            PRIMARY KEY (node, target)
        );
INSERT INTO "drains" VALUES('n1','','by ann');
CREATE TABLE events (
            id INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            kind TEXT NOT NULL,
            lease_id INTEGER REFERENCES leases (id),
            node TEXT,
            detail TEXT
        );
INSERT INTO "events" VALUES(1,60.0,'failed',1,'n1',NULL);
INSERT INTO "events" VALUES(2,60.0,'started',2,'n1',NULL);
INSERT INTO "events" VALUES(3,60.0,'submitted',3,NULL,NULL);
INSERT INTO "events" VALUES(4,61.0,'drained',NULL,'n1','n1 by ann');
CREATE TABLE lease_gpus (
            lease_id INTEGER NOT NULL REFERENCES leases (id),
            position INTEGER NOT NULL,
            node TEXT NOT NULL,
            gpu_index INTEGER NOT NULL,
            uuid TEXT NOT NULL,
            held INTEGER NOT NULL,
            PRIMARY KEY (lease_id, position)
        );
INSERT INTO "lease_gpus" VALUES(1,0,'n1',0,'GPU-n1-0',0);
INSERT INTO "lease_gpus" VALUES(2,0,'n1',0,'GPU-n1-0',1);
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
        );
INSERT INTO "leases" VALUES(1,'00000000000000000000000000000001','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": ["n1"], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": "train.py", "note": null}','failed',1,0.0,0.0,NULL,NULL,0,60.0,3,NULL,NULL);
INSERT INTO "leases" VALUES(2,'00000000000000000000000000000002','ann','{"kind": "shell", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": 7200, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": "debugging"}','running',1,0.0,0.0,7200.0,NULL,0,NULL,NULL,NULL,NULL);
INSERT INTO "leases" VALUES(3,'00000000000000000000000000000003','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null}','queued',0,0.0,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL);
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "meta" VALUES('id','8779b8921e4f3ef5');
INSERT INTO "meta" VALUES('host','here');
CREATE TABLE nodes (name TEXT PRIMARY KEY, spec TEXT NOT NULL, boot_id TEXT, gpus TEXT NOT NULL);
INSERT INTO "nodes" VALUES('n1','{"name": "n1", "ssh": "n1", "probe": "auto", "python": "python3"}','boot','[{"index": 0, "uuid": "GPU-n1-0", "name": "A100", "bus_id": null, "minor": null, "memory_total_mib": null, "memory_used_mib": null, "utilization_pct": null, "temperature_c": null, "power_w": null, "power_limit_w": null, "fault": null, "blind": null, "mig_instances": null, "drives_display": false, "reserve_counts_as_used": false, "processes": []}]');
CREATE TABLE outbox (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            node TEXT NOT NULL,
            verb TEXT NOT NULL,
            token TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            args TEXT NOT NULL
        );
INSERT INTO "outbox" VALUES(1,'n1','forget','00000000000000000000000000000001',0,'{}');
CREATE UNIQUE INDEX "idx__sqlite_migrations_migration_set_name"
    ON "_sqlite_migrations" ("migration_set", "name");
CREATE INDEX leases_by_end ON leases (ended_at);
CREATE UNIQUE INDEX one_gpu_one_holder ON lease_gpus (uuid) WHERE held;
CREATE TRIGGER events_stay BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
CREATE TRIGGER events_stand BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('outbox',1);
COMMIT;
