PRAGMA application_id = 1735423331;
BEGIN TRANSACTION;
CREATE TABLE "_sqlite_migrations" (
   "id" INTEGER PRIMARY KEY,
   "migration_set" TEXT,
   "name" TEXT,
   "applied_at" TEXT
);
INSERT INTO "_sqlite_migrations" VALUES(1,'gpucoord','m001_first_tables','2026-12-29 13:42:15.731763+00:00');
INSERT INTO "_sqlite_migrations" VALUES(2,'gpucoord','m002_teams','2026-12-29 13:42:15.734805+00:00');
INSERT INTO "_sqlite_migrations" VALUES(3,'gpucoord','m003_queue','2026-12-29 13:42:15.737668+00:00');
INSERT INTO "_sqlite_migrations" VALUES(4,'gpucoord','m004_messages','2026-12-29 13:42:15.740217+00:00');
INSERT INTO "_sqlite_migrations" VALUES(5,'gpucoord','m005_workloads','2026-12-29 13:42:15.745371+00:00');
INSERT INTO "_sqlite_migrations" VALUES(6,'gpucoord','m006_reports','2026-12-29 13:42:15.748775+00:00');
INSERT INTO "_sqlite_migrations" VALUES(7,'gpucoord','m007_retries','2026-12-29 13:42:15.751323+00:00');
CREATE TABLE alarms (subject TEXT PRIMARY KEY, since REAL NOT NULL, people TEXT NOT NULL);
CREATE TABLE books (
        slot INTEGER NOT NULL,
        party INTEGER NOT NULL REFERENCES parties (id),
        held_ms INTEGER NOT NULL DEFAULT 0,
        active_ms INTEGER NOT NULL DEFAULT 0,
        idle_ms INTEGER NOT NULL DEFAULT 0,
        unleased_ms INTEGER NOT NULL DEFAULT 0,
        seen_ms INTEGER NOT NULL DEFAULT 0,
        joules INTEGER NOT NULL DEFAULT 0,
        starts INTEGER NOT NULL DEFAULT 0,
        waited_ms INTEGER NOT NULL DEFAULT 0,
        longest_wait_ms INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (slot, party)
    ) WITHOUT ROWID;
INSERT INTO "books" VALUES(0,1,60000,0,0,0,0,0,1,0,0);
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
INSERT INTO "events" VALUES(1,0.0,'granted',1,'n2',NULL);
INSERT INTO "events" VALUES(2,60.0,'failed',1,'n2',NULL);
INSERT INTO "events" VALUES(3,70.0,'submitted',2,NULL,NULL);
CREATE TABLE footprints (
        day INTEGER, owner TEXT, name TEXT, gpus INTEGER, share_mib INTEGER, total_mib INTEGER,
        seconds REAL NOT NULL, peak_mib INTEGER NOT NULL, gpus_used INTEGER NOT NULL,
        PRIMARY KEY (day, owner, name, gpus, share_mib, total_mib)
    ) WITHOUT ROWID;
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
INSERT INTO "lease_gpus" VALUES(1,0,'n2',0,'GPU-n2-0',0,0);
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
        , account TEXT NOT NULL DEFAULT '', reclaim TEXT, reclaim_at REAL, shown_up INTEGER NOT NULL DEFAULT 0, batch INTEGER, sweep INTEGER REFERENCES leases (id), member INTEGER, part REAL NOT NULL DEFAULT 1, eligible_at REAL, restarts INTEGER NOT NULL DEFAULT 0, setback TEXT, rendezvous_port INTEGER, code_changed TEXT, retry_of INTEGER REFERENCES leases (id), released_by TEXT);
INSERT INTO "leases" VALUES(1,'00000000000000000000000000000001','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": ["n1", "n2"], "ruled_out": {}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": "train.py", "note": null, "preemptible": false, "start_at": null, "model": null, "min_mib": null, "share_mib": null, "mig": false, "node_count": 1, "rendezvous": false, "members": null, "at_once": null, "after": [], "restart": false, "port": null, "snapshot": null, "named": true, "alternatives": [], "own_disks": {"n1": "disk-1", "n2": "disk-2"}, "pins": {}, "max_time": {}, "spared": false}','failed',1,0.0,0.0,NULL,NULL,0,60.0,1,NULL,NULL,'ann',NULL,NULL,0,NULL,NULL,NULL,1.0,NULL,0,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "leases" VALUES(2,'00000000000000000000000000000002','ann','{"kind": "job", "gpus": 1, "gpu_ids": [], "nodes": ["n2"], "ruled_out": {"n1": "its files are on n2"}, "prefer": null, "staged": [], "time_s": null, "strict": false, "wait_s": null, "attended": false, "holder": null, "name": "train.py", "note": null, "preemptible": false, "start_at": null, "model": null, "min_mib": null, "share_mib": null, "mig": false, "node_count": 1, "rendezvous": false, "members": null, "at_once": null, "after": [], "restart": false, "port": null, "snapshot": null, "named": true, "alternatives": [], "own_disks": {"n1": "disk-1", "n2": "disk-2"}, "pins": {}, "max_time": {}, "spared": false}','queued',0,70.0,NULL,NULL,NULL,0,NULL,NULL,NULL,NULL,'ann',NULL,NULL,0,NULL,NULL,NULL,1.0,NULL,0,NULL,NULL,NULL,1,NULL);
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
INSERT INTO "meta" VALUES('id','22817ee37011f8ef');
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
CREATE TABLE parties (
        id INTEGER PRIMARY KEY, owner TEXT NOT NULL, node TEXT NOT NULL, model TEXT NOT NULL,
        UNIQUE (owner, node, model)
    );
INSERT INTO "parties" VALUES(1,'ann','n2','');
CREATE TABLE usage (
            owner TEXT NOT NULL,
            gpus REAL NOT NULL,
            started_at REAL NOT NULL,
            ended_at REAL NOT NULL,
            rate REAL NOT NULL,
            lease_id INTEGER REFERENCES leases (id),
            attempt INTEGER,
            node TEXT
        , model TEXT);
INSERT INTO "usage" VALUES('ann',1.0,0.0,60.0,1.0,1,1,'n2',NULL);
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
CREATE INDEX trespasses ON events (at) WHERE kind = 'trespass';
CREATE INDEX contention ON events (at) WHERE kind IN ('contention_began', 'contention_ended');
CREATE VIEW use_by_quarter_hour AS SELECT
        datetime(slot * 900, 'unixepoch') AS since, nullif(owner, '') AS user, node, model,
        held_ms / 3.6e6 AS held_h, active_ms / 3.6e6 AS active_h, idle_ms / 3.6e6 AS idle_h,
        unleased_ms / 3.6e6 AS unleased_h, seen_ms / 3.6e6 AS available_h, joules / 3.6e6 AS energy_kwh,
        starts, waited_ms / 3.6e6 AS waited_h
        FROM books JOIN parties ON id = party;
CREATE VIEW use_by_day AS SELECT
        date(since, 'localtime') AS day, user, node, model, sum(held_h) AS held_h, sum(active_h) AS active_h,
        sum(idle_h) AS idle_h, sum(unleased_h) AS unleased_h, sum(available_h) AS available_h,
        sum(energy_kwh) AS energy_kwh, sum(starts) AS starts, sum(waited_h) AS waited_h
        FROM use_by_quarter_hour GROUP BY day, user, node, model;
CREATE VIEW past_leases AS SELECT
        coalesce(sweep || '.' || member, id || '') AS id, account, user, json_extract(request, '$.kind') AS kind,
        json_extract(request, '$.name') AS name, json_extract(request, '$.note') AS note, state, exit_code, reason,
        datetime(submitted_at, 'unixepoch') AS submitted, datetime(started_at, 'unixepoch') AS started,
        datetime(ended_at, 'unixepoch') AS ended,
        (SELECT group_concat(node || ':' || gpu_index, ' ') FROM lease_gpus WHERE lease_id = leases.id) AS gpus,
        (SELECT total(gpus * (usage.ended_at - usage.started_at)) / 3600 FROM usage WHERE lease_id = leases.id)
            AS held_h
        FROM leases WHERE ended_at IS NOT NULL;
CREATE INDEX retries ON leases (retry_of) WHERE retry_of IS NOT NULL;
CREATE INDEX never_started ON leases (ended_at) WHERE attempt = 0;
ALTER TABLE leases ADD COLUMN release_note TEXT;
CREATE TABLE kept_out (account TEXT PRIMARY KEY, by TEXT NOT NULL, since REAL NOT NULL);
CREATE TABLE last_use (account TEXT PRIMARY KEY, at REAL NOT NULL, version TEXT);
ALTER TABLE leases ADD COLUMN cause TEXT;
ALTER TABLE leases ADD COLUMN cause_node TEXT;
ALTER TABLE leases ADD COLUMN lent TEXT NOT NULL DEFAULT '';
ALTER TABLE leases ADD COLUMN counted_from REAL;
ALTER TABLE leases ADD COLUMN cpus TEXT NOT NULL DEFAULT '[]';
CREATE TABLE lease_usage (
            lease_id INTEGER PRIMARY KEY REFERENCES leases (id),
            peak_gpu_memory_mib INTEGER,
            mean_gpu_memory_mib INTEGER,
            peak_gpu_utilization_pct INTEGER,
            mean_gpu_utilization_pct INTEGER,
            peak_cpus REAL,
            mean_cpus REAL,
            peak_memory_mib INTEGER,
            mean_memory_mib INTEGER,
            gpus_used INTEGER,
            starved_pct INTEGER,
            measured_s REAL NOT NULL
        );
CREATE TABLE usage_series (
            lease_id INTEGER PRIMARY KEY REFERENCES leases (id), ended_at REAL, record TEXT NOT NULL
        );
CREATE INDEX series_by_end ON usage_series (ended_at);
CREATE TABLE maintenance (
            node TEXT NOT NULL,
            uuid TEXT NOT NULL,
            gpu_index INTEGER,
            start REAL NOT NULL,
            until REAL,
            by TEXT NOT NULL,
            note TEXT,
            planned_at REAL NOT NULL
        );
ALTER TABLE usage ADD COLUMN project TEXT;
DROP VIEW use_by_day;
DROP VIEW use_by_quarter_hour;
ALTER TABLE books RENAME TO old_books;
ALTER TABLE parties RENAME TO old_parties;
CREATE TABLE parties (
        id INTEGER PRIMARY KEY, owner TEXT NOT NULL, node TEXT NOT NULL, model TEXT NOT NULL, project TEXT NOT NULL,
        UNIQUE (owner, node, model, project)
    );
CREATE TABLE books (
        slot INTEGER NOT NULL,
        party INTEGER NOT NULL REFERENCES parties (id),
        held_ms INTEGER NOT NULL DEFAULT 0,
        active_ms INTEGER NOT NULL DEFAULT 0,
        idle_ms INTEGER NOT NULL DEFAULT 0,
        unleased_ms INTEGER NOT NULL DEFAULT 0,
        seen_ms INTEGER NOT NULL DEFAULT 0,
        joules INTEGER NOT NULL DEFAULT 0,
        starts INTEGER NOT NULL DEFAULT 0,
        waited_ms INTEGER NOT NULL DEFAULT 0,
        longest_wait_ms INTEGER NOT NULL DEFAULT 0,
        PRIMARY KEY (slot, party)
    ) WITHOUT ROWID;
INSERT INTO parties SELECT *, '' FROM old_parties;
INSERT INTO books SELECT * FROM old_books;
DROP TABLE old_books;
DROP TABLE old_parties;
CREATE VIEW use_by_quarter_hour AS SELECT
        datetime(slot * 900, 'unixepoch') AS since, nullif(owner, '') AS user, node, model,
        sum(held_ms) / 3.6e6 AS held_h, sum(active_ms) / 3.6e6 AS active_h, sum(idle_ms) / 3.6e6 AS idle_h,
        sum(unleased_ms) / 3.6e6 AS unleased_h, sum(seen_ms) / 3.6e6 AS available_h,
        sum(joules) / 3.6e6 AS energy_kwh, sum(starts) AS starts, sum(waited_ms) / 3.6e6 AS waited_h
        FROM books JOIN parties ON id = party GROUP BY slot, owner, node, model;
CREATE VIEW use_by_day AS SELECT
        date(since, 'localtime') AS day, user, node, model, sum(held_h) AS held_h, sum(active_h) AS active_h,
        sum(idle_h) AS idle_h, sum(unleased_h) AS unleased_h, sum(available_h) AS available_h,
        sum(energy_kwh) AS energy_kwh, sum(starts) AS starts, sum(waited_h) AS waited_h
        FROM use_by_quarter_hour GROUP BY day, user, node, model;
CREATE VIEW use_by_project AS SELECT
        date(slot * 900, 'unixepoch', 'localtime') AS day, owner AS user, nullif(project, '') AS project,
        sum(held_ms) / 3.6e6 AS held_h, sum(active_ms) / 3.6e6 AS active_h, sum(idle_ms) / 3.6e6 AS idle_h,
        sum(unleased_ms) / 3.6e6 AS unleased_h, sum(joules) / 3.6e6 AS energy_kwh,
        sum(starts) AS starts, sum(waited_ms) / 3.6e6 AS waited_h
        FROM books JOIN parties ON id = party WHERE owner != '' GROUP BY day, owner, project;
DELETE FROM "sqlite_sequence";
COMMIT;
