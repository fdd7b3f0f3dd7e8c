"""The ledger's tables. A released migration is never edited: add another below it."""

from sqlite_utils import Database, Migrations

from gpucoord.ledger import usage_schema

APPLICATION_ID = 0x67707563  # "gpuc", in the file's header

STATEMENTS = {  # by the name of the migration, in the order in which they run
    "m001_first_tables": (
        f"PRAGMA application_id = {APPLICATION_ID}",
        "CREATE TABLE meta (key TEXT PRIMARY KEY, value TEXT NOT NULL)",
        """CREATE TABLE leases (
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
        )""",
        "CREATE INDEX leases_by_end ON leases (ended_at)",
        """CREATE TABLE lease_gpus (
            lease_id INTEGER NOT NULL REFERENCES leases (id),
            position INTEGER NOT NULL,
            node TEXT NOT NULL,
            gpu_index INTEGER NOT NULL,
            uuid TEXT NOT NULL,
            held INTEGER NOT NULL,
            PRIMARY KEY (lease_id, position)
        )""",
        "CREATE UNIQUE INDEX one_gpu_one_holder ON lease_gpus (uuid) WHERE held",
        """CREATE TABLE events (
            id INTEGER PRIMARY KEY,
            at REAL NOT NULL,
            kind TEXT NOT NULL,
            lease_id INTEGER REFERENCES leases (id),
            node TEXT,
            detail TEXT
        )""",
        "CREATE TRIGGER events_stay BEFORE DELETE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END",
        "CREATE TRIGGER events_stand BEFORE UPDATE ON events BEGIN SELECT RAISE(ABORT, 'append-only'); END",
        """CREATE TABLE outbox (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            node TEXT NOT NULL,
            verb TEXT NOT NULL,
            token TEXT NOT NULL,
            attempt INTEGER NOT NULL,
            args TEXT NOT NULL
        )""",
        "CREATE TABLE nodes (name TEXT PRIMARY KEY, spec TEXT NOT NULL, boot_id TEXT, gpus TEXT NOT NULL)",
        # `target` is a GPU's UUID, or '' for the whole node.
        """CREATE TABLE drains (
            node TEXT NOT NULL,
            target TEXT NOT NULL,
            note TEXT NOT NULL,
            PRIMARY KEY (node, target)
        )""",
    ),
    "m002_teams": (
        "ALTER TABLE leases ADD COLUMN account TEXT NOT NULL DEFAULT ''",
        "UPDATE leases SET account = user",
        "CREATE INDEX leases_by_owner ON leases (account, user, ended_at)",
        "CREATE INDEX events_by_lease ON events (lease_id)",
        "ALTER TABLE outbox ADD COLUMN account TEXT",
        "CREATE TABLE members (account TEXT PRIMARY KEY)",
        """CREATE TABLE logins (
            account TEXT NOT NULL REFERENCES members (account) ON DELETE CASCADE,
            node TEXT NOT NULL,
            name TEXT NOT NULL,
            problem TEXT,
            gate_version TEXT,
            PRIMARY KEY (account, node)
        )""",
    ),
    "m003_queue": (
        "ALTER TABLE leases ADD COLUMN reclaim TEXT",
        "ALTER TABLE leases ADD COLUMN reclaim_at REAL",
        "ALTER TABLE leases ADD COLUMN shown_up INTEGER NOT NULL DEFAULT 0",
        # Their owners were promised that overtime brings a notice and nothing more.
        """UPDATE leases SET request = substr(request, 1, length(request) - 1) || ', "spared": true}'
            WHERE ended_at IS NULL""",
        # One row for each start of a lease, and for each few minutes of somebody's work with no lease.
        """CREATE TABLE usage (
            owner TEXT NOT NULL,
            gpus REAL NOT NULL,
            started_at REAL NOT NULL,
            ended_at REAL NOT NULL,
            rate REAL NOT NULL,
            lease_id INTEGER REFERENCES leases (id),
            attempt INTEGER,
            node TEXT
        )""",
        "CREATE INDEX usage_by_end ON usage (ended_at)",
        "CREATE INDEX usage_by_lease ON usage (lease_id)",
        """INSERT INTO usage
            SELECT CASE WHEN instr(user || '/', account || '/') = 1 THEN user ELSE account || '/' || user END,
                count(*), started_at, ended_at, 1, id, attempt, node
            FROM leases JOIN lease_gpus ON lease_id = id WHERE ended_at IS NOT NULL GROUP BY id""",
        "CREATE TABLE boosts (name TEXT PRIMARY KEY, until REAL NOT NULL, by TEXT NOT NULL, note TEXT)",
    ),
    "m004_messages": (
        "ALTER TABLE leases ADD COLUMN batch INTEGER",
        "CREATE INDEX leases_by_batch ON leases (batch)",
        # `destination` is a hook's digest or a person's inbox, and never a URL.
        """CREATE TABLE mail (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            destination TEXT NOT NULL,
            topic TEXT NOT NULL,
            message TEXT,
            queued_at REAL NOT NULL,
            sent_at REAL
        )""",
        "CREATE UNIQUE INDEX mail_waiting ON mail (destination, topic) WHERE sent_at IS NULL",
        "CREATE INDEX mail_in_order ON mail (destination, sent_at, id)",
        "CREATE TABLE alarms (subject TEXT PRIMARY KEY, since REAL NOT NULL, people TEXT NOT NULL)",
        """CREATE TABLE hooks (
            destination TEXT PRIMARY KEY,
            problem TEXT,
            fix TEXT,
            failures INTEGER NOT NULL,
            lost INTEGER NOT NULL,
            not_before REAL NOT NULL,
            gone TEXT
        )""",
    ),
    "m005_workloads": (
        "ALTER TABLE leases ADD COLUMN sweep INTEGER REFERENCES leases (id)",
        "ALTER TABLE leases ADD COLUMN member INTEGER",
        "ALTER TABLE leases ADD COLUMN part REAL NOT NULL DEFAULT 1",
        "ALTER TABLE leases ADD COLUMN eligible_at REAL",
        "ALTER TABLE leases ADD COLUMN restarts INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE leases ADD COLUMN setback TEXT",
        "ALTER TABLE leases ADD COLUMN rendezvous_port INTEGER",
        "ALTER TABLE leases ADD COLUMN code_changed TEXT",
        "CREATE UNIQUE INDEX each_member_once ON leases (sweep, member) WHERE sweep IS NOT NULL",
        "ALTER TABLE lease_gpus ADD COLUMN is_share INTEGER NOT NULL DEFAULT 0",
        "DROP INDEX one_gpu_one_holder",
        "CREATE UNIQUE INDEX one_gpu_one_holder ON lease_gpus (uuid) WHERE held AND NOT is_share",
        "CREATE INDEX gpus_held ON lease_gpus (uuid) WHERE held",
        """CREATE TRIGGER shares_only_beside_shares BEFORE INSERT ON lease_gpus
            WHEN new.held
                AND EXISTS (SELECT 1 FROM lease_gpus WHERE uuid = new.uuid AND held AND is_share != new.is_share)
            BEGIN SELECT RAISE(ABORT, 'a share beside an exclusive lease'); END""",
    ),
    "m006_reports": usage_schema.STATEMENTS,
    "m007_retries": (
        "ALTER TABLE leases ADD COLUMN retry_of INTEGER REFERENCES leases (id)",
        "CREATE INDEX retries ON leases (retry_of) WHERE retry_of IS NOT NULL",
        "CREATE INDEX never_started ON leases (ended_at) WHERE attempt = 0",
        "ALTER TABLE leases ADD COLUMN released_by TEXT",
        # Format 6 records who released a lease that is still stopping only in its reason, as "by NAME".
        """UPDATE leases SET released_by = substr(reason, 4)
            WHERE ended_at IS NULL AND setback IS NULL AND reason GLOB 'by *'""",
        "ALTER TABLE leases ADD COLUMN release_note TEXT",
        "CREATE TABLE kept_out (account TEXT PRIMARY KEY, by TEXT NOT NULL, since REAL NOT NULL)",
        "CREATE TABLE last_use (account TEXT PRIMARY KEY, at REAL NOT NULL, version TEXT)",
        "INSERT INTO last_use SELECT account, max(submitted_at), NULL FROM leases GROUP BY account",
        "ALTER TABLE leases ADD COLUMN cause TEXT",
        "ALTER TABLE leases ADD COLUMN cause_node TEXT",
        "ALTER TABLE leases ADD COLUMN lent TEXT NOT NULL DEFAULT ''",
        "ALTER TABLE leases ADD COLUMN counted_from REAL",
        "ALTER TABLE leases ADD COLUMN cpus TEXT NOT NULL DEFAULT '[]'",
        """CREATE TABLE lease_usage (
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
        )""",
        """CREATE TABLE usage_series (
            lease_id INTEGER PRIMARY KEY REFERENCES leases (id), ended_at REAL, record TEXT NOT NULL
        )""",
        "CREATE INDEX series_by_end ON usage_series (ended_at)",
        # `uuid` is a GPU's, or '' for the whole node.
        """CREATE TABLE maintenance (
            node TEXT NOT NULL,
            uuid TEXT NOT NULL,
            gpu_index INTEGER,
            start REAL NOT NULL,
            until REAL,
            by TEXT NOT NULL,
            note TEXT,
            planned_at REAL NOT NULL
        )""",
        *usage_schema.WITH_PROJECTS,
    ),
}

migrations = Migrations("gpucoord")
for name in STATEMENTS:

    @migrations(name=name)
    def _migrate(db: Database, name: str = name) -> None:
        for statement in STATEMENTS[name]:
            db.execute(statement)
