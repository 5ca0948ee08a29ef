"""The SQLite schema. `PRAGMA user_version` counts the applied migrations; a released one never changes."""

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE snapshots (key TEXT PRIMARY KEY, policy TEXT NOT NULL)",
        """CREATE TABLE sessions (
            id TEXT PRIMARY KEY,
            change INTEGER NOT NULL,
            revision INTEGER NOT NULL,
            parent TEXT,
            policy TEXT NOT NULL,
            ceiling TEXT,
            expires_at REAL NOT NULL,
            ended_at REAL,
            record TEXT NOT NULL
        )""",
        "CREATE INDEX sessions_by_change ON sessions (change)",
        "CREATE INDEX sessions_by_parent ON sessions (parent) WHERE parent IS NOT NULL",
        # A range's first and last address, as a version byte and then big-endian bytes.
        "CREATE TABLE sources (first BLOB PRIMARY KEY, last BLOB NOT NULL, session TEXT NOT NULL)",
        "CREATE INDEX sources_by_session ON sources (session)",
        "CREATE TABLE changes (latest INTEGER NOT NULL)",
        "INSERT INTO changes VALUES (1)",
        """CREATE TABLE accounts (
            owner TEXT NOT NULL,
            ceiling INTEGER NOT NULL,
            rule TEXT NOT NULL,
            measure TEXT NOT NULL,
            since REAL NOT NULL,
            spent REAL NOT NULL,
            epoch INTEGER NOT NULL,
            warned INTEGER NOT NULL,
            shares TEXT NOT NULL,
            PRIMARY KEY (owner, ceiling, rule, measure)
        ) WITHOUT ROWID""",
        """CREATE TABLE names (
            owner TEXT NOT NULL,
            ceiling INTEGER NOT NULL,
            rule TEXT NOT NULL,
            number INTEGER NOT NULL,
            name BLOB NOT NULL,
            PRIMARY KEY (owner, ceiling, rule, number),
            UNIQUE (owner, ceiling, rule, name)
        ) WITHOUT ROWID""",
        """CREATE TABLE approvals (
            number INTEGER PRIMARY KEY,
            id TEXT NOT NULL UNIQUE,
            revision INTEGER NOT NULL,
            pending INTEGER NOT NULL,
            owner TEXT NOT NULL,
            covers TEXT NOT NULL,
            expires_at REAL NOT NULL,
            stands_until REAL,
            record TEXT NOT NULL
        )""",
        "CREATE INDEX approvals_pending ON approvals (number) WHERE pending",
        "CREATE INDEX approvals_standing ON approvals (covers) WHERE stands_until IS NOT NULL",
        "CREATE INDEX approvals_by_owner ON approvals (owner)",
        """CREATE TABLE marks (
            owner TEXT NOT NULL,
            key TEXT NOT NULL,
            until REAL NOT NULL,
            PRIMARY KEY (owner, key)
        ) WITHOUT ROWID""",
        """CREATE TRIGGER purge_accounts AFTER DELETE ON sessions WHEN OLD.ended_at IS NOT NULL BEGIN
            DELETE FROM accounts WHERE owner = OLD.id;
            DELETE FROM names WHERE owner = OLD.id;
            DELETE FROM approvals WHERE owner = OLD.id AND NOT pending;
            DELETE FROM marks WHERE owner = OLD.id;
        END""",
    ),
)
