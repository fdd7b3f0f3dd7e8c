-- A ledger as version 0.2 writes it. It must go on opening, so never edit it.
PRAGMA application_id = 1735423331;
BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'gpucoord','m001_first_tables','2026-12-25 16:00:43.585472+00:00');
INSERT INTO "_sqlite_migrations" VALUES(2,'gpucoord','m002_teams','2026-12-25 16:00:43.588093+00:00');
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
INSERT INTO "events" VALUES(1,0.0,'joined',NULL,NULL,'bob');
INSERT INTO "events" VALUES(2,1.0,'trespass',1,'n1','eve''s python');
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
        , account TEXT NOT NULL DEFAULT '');
INSERT INTO "leases" VALUES(1,'00000000000000000000000000000001','kim','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null}','running',1,0.0,0.0,NULL,NULL,0,NULL,NULL,NULL,NULL,'bob');
CREATE TABLE logins (
            account TEXT NOT NULL REFERENCES members (account) ON DELETE CASCADE,
            node TEXT NOT NULL,
            name TEXT NOT NULL,
            problem TEXT,
            gate_version TEXT,
            PRIMARY KEY (account, node)
        );
INSERT INTO "logins" VALUES('bob','n1','robert',NULL,'0.2.0');
INSERT INTO "logins" VALUES('bob','n2','bob','no way in',NULL);
CREATE TABLE members (account TEXT PRIMARY KEY);
INSERT INTO "members" VALUES('bob');
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "meta" VALUES('id','aacda3285d5aa39e');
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
INSERT INTO "outbox" VALUES(1,'n1','warn','00000000000000000000000000000001',1,'{"text": "lease 1: eve''s python"}','bob');
CREATE UNIQUE INDEX "idx__sqlite_migrations_migration_set_name"
    ON "_sqlite_migrations" ("migration_set", "name");
CREATE INDEX leases_by_end ON leases (ended_at);
CREATE UNIQUE INDEX one_gpu_one_holder ON lease_gpus (uuid) WHERE held;
CREATE TRIGGER events_stay BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
CREATE TRIGGER events_stand BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
CREATE INDEX leases_by_owner ON leases (account, user, ended_at);
CREATE INDEX events_by_lease ON events (lease_id);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('outbox',1);
COMMIT;
