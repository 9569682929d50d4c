"""The tables of the Postgres memory, and the SQL that reads and writes them."""

from dataclasses import dataclass

from psycopg import Connection, errors, sql

from spin_dspy.errors import InputError
from spin_dspy.lm.embeddings import DIMENSIONS

VERSION = 1
LOCK_CLASS = 0x5350494E  # "SPIN": the first half of our advisory locks' keys

_CATALOGUE = """
    CREATE TABLE spin_memory_schema (version integer NOT NULL);
    INSERT INTO spin_memory_schema VALUES ({version});
    CREATE TABLE spin_memories (id serial PRIMARY KEY, name text NOT NULL UNIQUE)
"""
# Steps with one text share a vector: HNSW loses recall on many equal ones. A step is `json`,
# which unlike `text` and `jsonb` can hold the NULs and lone surrogates that logs contain.
_TABLES = """
    CREATE TABLE {texts} (digest bytea PRIMARY KEY, embedding vector({dimensions}) NOT NULL);
    CREATE TABLE {steps} (
        digest bytea PRIMARY KEY, text bytea NOT NULL, scenario bytea NOT NULL, step json NOT NULL
    );
    CREATE INDEX ON {steps} (text, digest)
"""
BUILD_INDEX = """
    SET LOCAL maintenance_work_mem = '512MB';
    SET LOCAL max_parallel_maintenance_workers = 0;  -- containers have little shared memory
    CREATE INDEX {index} ON {texts} USING hnsw (embedding vector_ip_ops)
        WITH (m = 32, ef_construction = 200)
"""
_SEARCH = """
    SELECT step, -near.distance AS cosine FROM ({candidates}) AS near
    CROSS JOIN LATERAL (
        SELECT digest, step FROM {{steps}}
        WHERE text = near.digest AND scenario IS DISTINCT FROM %(excluded)s
        ORDER BY digest LIMIT %(k)s
    ) AS logged
    ORDER BY near.distance, logged.digest LIMIT %(k)s
"""
SEARCH_INDEX = _SEARCH.format(
    candidates="""
        SELECT digest, embedding <#> %(vector)s AS distance FROM {texts}
        ORDER BY distance LIMIT %(candidates)s
    """
)
# Adding zero keeps the planner from using the HNSW index.
SEARCH_EXACT = _SEARCH.format(
    candidates="""
        SELECT digest, (embedding <#> %(vector)s) + 0 AS distance FROM {texts}
        WHERE digest NOT IN (
            SELECT text FROM {steps} AS own WHERE scenario = %(excluded)s
            AND NOT EXISTS (SELECT FROM {steps} WHERE text = own.text AND scenario <> own.scenario)
        )
        ORDER BY distance LIMIT %(candidates)s
    """
)


@dataclass(frozen=True)
class Tables:
    """One memory's tables. They are named by its number, so its name is only ever a value.

    With an index of its own, a small memory is searched as well beside a large one as alone.
    """

    number: int

    @property
    def index(self) -> str:
        return f"spin_memory_{self.number}_hnsw"

    def query(self, template: str) -> sql.Composed:
        return sql.SQL(template).format(
            texts=sql.Identifier(f"spin_memory_{self.number}_texts"),
            steps=sql.Identifier(f"spin_memory_{self.number}_steps"),
            index=sql.Identifier(self.index),
            dimensions=DIMENSIONS,
        )


def lock(connection: Connection, number: int) -> None:
    """Queue behind other writers of memory `number` (0: the catalogue) until the commit."""
    connection.execute("SELECT pg_advisory_xact_lock(%s, %s)", [LOCK_CLASS, number])


def exists(connection: Connection, relation: str) -> bool:
    return connection.execute("SELECT to_regclass(%s)", [relation]).fetchone() != (None,)


def prepare(connection: Connection, name: str) -> Tables:
    """Find the memory called `name`, creating only what is missing, so a reader needs no DDL."""
    with connection.transaction():
        lock(connection, 0)
        _require_pgvector(connection)
        if not exists(connection, "spin_memory_schema"):
            connection.execute(sql.SQL(_CATALOGUE).format(version=VERSION))
        [(version,)] = connection.execute("SELECT max(version) FROM spin_memory_schema")
        if version != VERSION:
            raise InputError(
                f"the database holds memories of version {version}, but this release reads "
                f"version {VERSION}: upgrade spin-dspy"
            )
        found = connection.execute("SELECT id FROM spin_memories WHERE name = %s", [name])
        if row := found.fetchone():
            return Tables(row[0])
        insert = "INSERT INTO spin_memories (name) VALUES (%s) RETURNING id"
        [(number,)] = connection.execute(insert, [name])
        connection.execute(Tables(number).query(_TABLES))
        return Tables(number)


def _require_pgvector(connection: Connection) -> None:
    row = connection.execute(
        "SELECT installed_version FROM pg_available_extensions WHERE name = 'vector'"
    ).fetchone()
    if row is None:
        raise InputError("the Postgres server lacks the pgvector extension: install it there")
    if row == (None,):
        try:
            connection.execute("CREATE EXTENSION vector")
        except errors.InsufficientPrivilege:
            raise InputError(
                "pgvector is not enabled in this database: have a superuser run "
                "CREATE EXTENSION vector"
            ) from None
