PRAGMA application_id = 1735423331;
BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'gpucoord','m001_first_tables','2026-12-26 09:30:32.518097+00:00');
INSERT INTO "_sqlite_migrations" VALUES(2,'gpucoord','m002_teams','2026-12-26 09:30:32.520416+00:00');
INSERT INTO "_sqlite_migrations" VALUES(3,'gpucoord','m003_queue','2026-12-26 09:30:32.522530+00:00');
INSERT INTO "_sqlite_migrations" VALUES(4,'gpucoord','m004_messages','2026-12-26 09:30:32.524096+00:00');
INSERT INTO "_sqlite_migrations" VALUES(5,'gpucoord','m005_workloads','2026-12-26 09:30:32.527532+00:00');
CREATE TABLE alarms (subject TEXT PRIMARY KEY, since REAL NOT NULL, people TEXT NOT NULL);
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
INSERT INTO "events" VALUES(1,10.0,'submitted',1,NULL,NULL);
INSERT INTO "events" VALUES(2,10.0,'failed',2,'n1',NULL);
INSERT INTO "events" VALUES(3,10.0,'granted',3,'n1',NULL);
INSERT INTO "events" VALUES(4,10.0,'stopping',4,'n1','rank 0, on n1: it failed');
CREATE TABLE hooks (
            destination TEXT PRIMARY KEY,
            problem TEXT,
            fix TEXT,
            failures INTEGER NOT NULL,
            lost INTEGER NOT NULL,
            not_before REAL NOT NULL,
            gone TEXT
        );
CREATE TABLE lease_gpus (
            lease_id INTEGER NOT NULL REFERENCES leases (id),
            position INTEGER NOT NULL,
            node TEXT NOT NULL,
            gpu_index INTEGER NOT NULL,
            uuid TEXT NOT NULL,
            held INTEGER NOT NULL, is_share INTEGER NOT NULL DEFAULT 0,
            PRIMARY KEY (lease_id, position)
        );
INSERT INTO "lease_gpus" VALUES(2,0,'n1',0,'GPU-n1-0',0,1);
INSERT INTO "lease_gpus" VALUES(3,0,'n1',0,'GPU-n1-0',1,1);
INSERT INTO "lease_gpus" VALUES(4,0,'n1',1,'GPU-n1-1',0,0);
INSERT INTO "lease_gpus" VALUES(4,1,'n2',0,'GPU-n2-0',1,0);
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
        , account TEXT NOT NULL DEFAULT '', reclaim TEXT, reclaim_at REAL, shown_up INTEGER NOT NULL DEFAULT 0, batch INTEGER, sweep INTEGER REFERENCES leases (id), member INTEGER, part REAL NOT NULL DEFAULT 1, eligible_at REAL, restarts INTEGER NOT NULL DEFAULT 0, setback TEXT, rendezvous_port INTEGER, code_changed TEXT);
INSERT INTO "leases" VALUES(1,'00000000000000000000000000000001','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null, "preemptible": false, "start_at": null, "model": null, "min_mib": null, "share_mib": 10240, "mig": false, "node_count": 1, "rendezvous": false, "members": "0-9", "at_once": 2, "after": [], "restart": false, "port": null, "snapshot": null, "max_time": {}, "spared": false}','queued',0,0.0,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'ann',NULL,NULL,0,1,NULL,NULL,0.125,NULL,0,NULL,NULL,NULL);
INSERT INTO "leases" VALUES(2,'a961316501ac720c9e7e3bdf6df2602c','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null, "preemptible": false, "start_at": null, "model": null, "min_mib": null, "share_mib": 10240, "mig": false, "node_count": 1, "rendezvous": false, "members": null, "at_once": null, "after": [], "restart": false, "port": null, "snapshot": null, "max_time": {}, "spared": false}','failed',1,0.0,0.0,NULL,NULL,0,9.0,2,NULL,NULL,'ann',NULL,NULL,0,1,1,0,0.125,NULL,0,NULL,NULL,NULL);
INSERT INTO "leases" VALUES(3,'cffcb7abb411477e589d99fd47de3d07','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null, "preemptible": false, "start_at": null, "model": null, "min_mib": null, "share_mib": 10240, "mig": false, "node_count": 1, "rendezvous": false, "members": null, "at_once": null, "after": [], "restart": false, "port": null, "snapshot": null, "max_time": {}, "spared": false}','running',1,0.0,0.0,NULL,NULL,0,NULL,NULL,NULL,NULL,'ann',NULL,NULL,0,1,1,1,0.125,NULL,0,NULL,NULL,NULL);
INSERT INTO "leases" VALUES(4,'00000000000000000000000000000004','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": [], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": null, "note": null, "preemptible": false, "start_at": null, "model": null, "min_mib": null, "share_mib": null, "mig": false, "node_count": 2, "rendezvous": true, "members": null, "at_once": null, "after": [], "restart": true, "port": null, "snapshot": null, "max_time": {}, "spared": false}','stopping',1,0.0,0.0,NULL,NULL,0,NULL,3,NULL,'rank 0, on n1: it failed','ann',NULL,NULL,0,NULL,NULL,NULL,1.0,NULL,0,'exited',20029,NULL);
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
CREATE TABLE members (account TEXT PRIMARY KEY);
CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL);
INSERT INTO "meta" VALUES('id','374df929e068487b');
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
INSERT INTO "outbox" VALUES(1,'n1','preempt','00000000000000000000000000000004',1,'{}','ann');
INSERT INTO "outbox" VALUES(2,'n2','preempt','00000000000000000000000000000004',1,'{}','ann');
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
CREATE TRIGGER events_stay BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
CREATE TRIGGER events_stand BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END;
CREATE INDEX leases_by_owner ON leases (account, user, ended_at);
CREATE INDEX events_by_lease ON events (lease_id);
CREATE INDEX usage_by_end ON usage (ended_at);
CREATE INDEX usage_by_lease ON usage (lease_id);
CREATE INDEX leases_by_batch ON leases (batch);
CREATE UNIQUE INDEX mail_waiting ON mail (destination, topic) WHERE sent_at IS NULL;
CREATE INDEX mail_in_order ON mail (destination, sent_at, id);
CREATE UNIQUE INDEX each_member_once ON leases (sweep, member) WHERE sweep IS NOT NULL;
CREATE UNIQUE INDEX one_gpu_one_holder ON lease_gpus (uuid) WHERE held AND NOT is_share;
CREATE INDEX gpus_held ON lease_gpus (uuid) WHERE held;
CREATE TRIGGER shares_only_beside_shares BEFORE INSERT ON lease_gpus
            WHEN new.held
                AND EXISTS (SELECT 1 FROM lease_gpus WHERE uuid = new.uuid AND held AND is_share != new.is_share)
            BEGIN SELECT RAISE(ABORT, 'a share beside an exclusive lease'); END;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('outbox',2);
COMMIT;
