"""The migrations of the totals for reports (the table `books`) and of the documented views. Never edit them."""

# `slot` counts quarters of an hour since 1970.
_BOOKS = """CREATE TABLE books (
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
    ) WITHOUT ROWID"""
_USE_BY_DAY = """CREATE VIEW use_by_day AS SELECT
        date(since, 'localtime') AS day, user, node, model, sum(held_h) AS held_h, sum(active_h) AS active_h,
        sum(idle_h) AS idle_h, sum(unleased_h) AS unleased_h, sum(available_h) AS available_h,
        sum(energy_kwh) AS energy_kwh, sum(starts) AS starts, sum(waited_h) AS waited_h
        FROM use_by_quarter_hour GROUP BY day, user, node, model"""

STATEMENTS = (
    "ALTER TABLE usage ADD COLUMN model TEXT",
    # The LIMIT keeps SQLite from reading the JSON again for each row of `usage`.
    """WITH models AS (
            SELECT json_extract(value, '$.uuid') AS uuid, json_extract(value, '$.name') AS name
            FROM nodes, json_each(gpus) LIMIT -1
        )
        UPDATE usage SET model = (
            SELECT name FROM lease_gpus JOIN models USING (uuid)
            WHERE lease_id = usage.lease_id AND node = usage.node
        )""",
    """CREATE TABLE parties (
        id INTEGER PRIMARY KEY, owner TEXT NOT NULL, node TEXT NOT NULL, model TEXT NOT NULL,
        UNIQUE (owner, node, model)
    )""",
    _BOOKS,
    """CREATE TABLE footprints (
        day INTEGER, owner TEXT, name TEXT, gpus INTEGER, share_mib INTEGER, total_mib INTEGER,
        seconds REAL NOT NULL, peak_mib INTEGER NOT NULL, gpus_used INTEGER NOT NULL,
        PRIMARY KEY (day, owner, name, gpus, share_mib, total_mib)
    ) WITHOUT ROWID""",
    "CREATE INDEX trespasses ON events (at) WHERE kind = 'trespass'",
    "CREATE INDEX contention ON events (at) WHERE kind IN ('contention_began', 'contention_ended')",
    "INSERT INTO parties SELECT DISTINCT NULL, owner, coalesce(node, ''), coalesce(model, '') FROM usage",
    """WITH RECURSIVE pieces(party, is_leased, gpus, since, until, slot) AS (
            SELECT id, lease_id IS NOT NULL, gpus, started_at, ended_at, CAST(started_at / 900 AS INTEGER)
            FROM usage AS u JOIN parties AS p
                ON (p.owner, p.node, p.model) = (u.owner, coalesce(u.node, ''), coalesce(u.model, ''))
            UNION ALL
            SELECT party, is_leased, gpus, (slot + 1) * 900, until, slot + 1 FROM pieces WHERE until > (slot + 1) * 900
        )
        INSERT INTO books (slot, party, held_ms, unleased_ms)
        SELECT slot, party, round(sum(ms * is_leased)), round(sum(ms * (1 - is_leased)))
        FROM (SELECT *, 1000 * gpus * (min(until, (slot + 1) * 900) - since) AS ms FROM pieces)
        GROUP BY slot, party""",
    """INSERT INTO books (slot, party, starts, waited_ms, longest_wait_ms)
        SELECT slot, party, count(*), round(sum(ms)), round(max(ms)) FROM (
            SELECT CAST(u.started_at / 900 AS INTEGER) AS slot, p.id AS party,
                1000 * max(0, u.started_at - coalesce(json_extract(request, '$.start_at'), eligible_at, submitted_at))
                AS ms
            FROM usage AS u JOIN leases ON leases.id = u.lease_id JOIN parties AS p
                ON (p.owner, p.node, p.model) = (u.owner, coalesce(u.node, ''), coalesce(u.model, ''))
            WHERE u.attempt = 1
        ) WHERE true GROUP BY slot, party
        ON CONFLICT (slot, party) DO UPDATE SET
            starts = excluded.starts, waited_ms = excluded.waited_ms,
            longest_wait_ms = excluded.longest_wait_ms""",
    """CREATE VIEW use_by_quarter_hour AS SELECT
        datetime(slot * 900, 'unixepoch') AS since, nullif(owner, '') AS user, node, model,
        held_ms / 3.6e6 AS held_h, active_ms / 3.6e6 AS active_h, idle_ms / 3.6e6 AS idle_h,
        unleased_ms / 3.6e6 AS unleased_h, seen_ms / 3.6e6 AS available_h, joules / 3.6e6 AS energy_kwh,
        starts, waited_ms / 3.6e6 AS waited_h
        FROM books JOIN parties ON id = party""",
    _USE_BY_DAY,
    """CREATE VIEW past_leases AS SELECT
        coalesce(sweep || '.' || member, id || '') AS id, account, user, json_extract(request, '$.kind') AS kind,
        json_extract(request, '$.name') AS name, json_extract(request, '$.note') AS note, state, exit_code, reason,
        datetime(submitted_at, 'unixepoch') AS submitted, datetime(started_at, 'unixepoch') AS started,
        datetime(ended_at, 'unixepoch') AS ended,
        (SELECT group_concat(node || ':' || gpu_index, ' ') FROM lease_gpus WHERE lease_id = leases.id) AS gpus,
        (SELECT total(gpus * (usage.ended_at - usage.started_at)) / 3600 FROM usage WHERE lease_id = leases.id)
            AS held_h
        FROM leases WHERE ended_at IS NOT NULL""",
)

# SQLite cannot change a table's UNIQUE, so `parties` is made again. So is `books`: dropping a table that it refers to
# would read all of it once for each party.
WITH_PROJECTS = (
    "ALTER TABLE usage ADD COLUMN project TEXT",
    "DROP VIEW use_by_day",
    "DROP VIEW use_by_quarter_hour",
    "ALTER TABLE books RENAME TO old_books",
    "ALTER TABLE parties RENAME TO old_parties",
    """CREATE TABLE parties (
        id INTEGER PRIMARY KEY, owner TEXT NOT NULL, node TEXT NOT NULL, model TEXT NOT NULL, project TEXT NOT NULL,
        UNIQUE (owner, node, model, project)
    )""",
    _BOOKS,
    "INSERT INTO parties SELECT *, '' FROM old_parties",
    "INSERT INTO books SELECT * FROM old_books",
    "DROP TABLE old_books",
    "DROP TABLE old_parties",
    """CREATE VIEW use_by_quarter_hour AS SELECT
        datetime(slot * 900, 'unixepoch') AS since, nullif(owner, '') AS user, node, model,
        sum(held_ms) / 3.6e6 AS held_h, sum(active_ms) / 3.6e6 AS active_h, sum(idle_ms) / 3.6e6 AS idle_h,
        sum(unleased_ms) / 3.6e6 AS unleased_h, sum(seen_ms) / 3.6e6 AS available_h,
        sum(joules) / 3.6e6 AS energy_kwh, sum(starts) AS starts, sum(waited_ms) / 3.6e6 AS waited_h
        FROM books JOIN parties ON id = party GROUP BY slot, owner, node, model""",
    _USE_BY_DAY,
    """CREATE VIEW use_by_project AS SELECT
        date(slot * 900, 'unixepoch', 'localtime') AS day, owner AS user, nullif(project, '') AS project,
        sum(held_ms) / 3.6e6 AS held_h, sum(active_ms) / 3.6e6 AS active_h, sum(idle_ms) / 3.6e6 AS idle_h,
        sum(unleased_ms) / 3.6e6 AS unleased_h, sum(joules) / 3.6e6 AS energy_kwh,
        sum(starts) AS starts, sum(waited_ms) / 3.6e6 AS waited_h
        FROM books JOIN parties ON id = party WHERE owner != '' GROUP BY day, owner, project""",
)
