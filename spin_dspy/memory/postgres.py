"""A memory in Postgres with pgvector, which many processes can share."""

import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, Self

import numpy as np

from spin_dspy.errors import InputError, SpinError
from spin_dspy.lm.embeddings import embed
from spin_dspy.memory.store import LoggedStep, digest_of, search_text

try:
    import psycopg
    from pgvector.psycopg import register_vector
    from psycopg.conninfo import conninfo_to_dict
    from psycopg_pool import ConnectionPool
except ImportError as error:
    raise InputError(
        "a Postgres memory needs the postgres extra: pip install '.[postgres]' in the checkout"
    ) from error

from spin_dspy.memory import postgres_schema as schema

WAIT_SECONDS = 10
MAX_CONNECTIONS = 8
MAX_NAME = 200
SEARCH_BREADTH = 400  # pgvector's hnsw.ef_search
NEAR = 0.85  # below this cosine, the index has often settled in the wrong cluster
SPARE_CANDIDATES = 20  # to stand in for those of an excluded scenario
EMBEDDING_CHUNK = 2048


class PostgresMemory:
    """The memory called `name` in the database at `url`. It is created if it is not there."""

    def __init__(
        self, url: str, name: str = "default", encode: Callable[[list[str]], np.ndarray] = embed
    ) -> None:
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise InputError(f"a memory's name must be 1 to {MAX_NAME} printable characters")
        self.name = name
        self._encode = encode
        settings = {"connect_timeout": WAIT_SECONDS, **_settings(url), "autocommit": True}
        self._server = f"{settings.get('host', 'localhost')}:{settings.get('port', 5432)}"
        # A direct connection fails at once and says why, where the pool would keep trying.
        with self._reporting(InputError), psycopg.connect(**settings) as connection:
            self._tables = schema.prepare(connection, name)
        self._pool = ConnectionPool(
            kwargs=settings,
            min_size=1,
            max_size=MAX_CONNECTIONS,
            timeout=WAIT_SECONDS,
            configure=_configure,
            check=ConnectionPool.check_connection,
            open=True,
        )
        self.close = weakref.finalize(self, self._pool.close)

    def add(self, steps: Iterable[LoggedStep]) -> None:
        """Store the new steps, all or none. Only texts that are not there yet are embedded."""
        by_digest = {step.digest(): step for step in steps}
        if not by_digest:
            return
        with self._connection() as connection, connection.transaction():
            schema.lock(connection, self._tables.number)
            fresh = self._absent(connection, "{steps}", by_digest)
            texts = {search_text(step.task, step.agent) for step in fresh.values()}
            by_text = {digest_of(text): text for text in sorted(texts)}
            self._copy_texts(connection, list(self._absent(connection, "{texts}", by_text).items()))
            self._copy_steps(connection, fresh)
            # Building the index over the first batch is far quicker than growing it row by row.
            if not schema.exists(connection, self._tables.index):
                connection.execute(self._tables.query(schema.BUILD_INDEX))
            if fresh:
                connection.execute(self._tables.query("ANALYZE {texts}, {steps}"))

    def nearest(
        self,
        task: str,
        agent: str,
        k: int = 5,
        exclude_scenario: str | None = None,
        *,
        exact: bool = False,
    ) -> list[LoggedStep]:
        """Search the index, then every row if its hits are few or far. `exact` skips it."""
        if k < 1:
            return []
        values = {
            "vector": self._encode([search_text(task, agent)])[0],
            "excluded": None if exclude_scenario is None else digest_of(exclude_scenario),
            "k": k,
            "candidates": k + SPARE_CANDIDATES,
        }
        rows = [] if exact else self._rows(schema.SEARCH_INDEX, values)
        if len(rows) < k or rows[-1][1] < NEAR:
            rows = self._rows(schema.SEARCH_EXACT, values)
        return [LoggedStep(**step) for step, _ in rows]

    def __len__(self) -> int:
        return self._rows("SELECT count(*) FROM {steps}", {})[0][0]

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __repr__(self) -> str:
        return f"<PostgresMemory {self.name!r} at {self._server}>"

    def _rows(self, template: str, values: dict[str, Any]) -> list[tuple[Any, ...]]:
        with self._connection() as connection:
            # A prepared statement's generic plan cannot see the limit, and may shun the index.
            query = self._tables.query(template)
            return connection.execute(query, values, prepare=False).fetchall()

    def _absent(
        self, connection: psycopg.Connection, table: str, by_digest: dict[bytes, Any]
    ) -> dict[bytes, Any]:
        query = self._tables.query(f"SELECT digest FROM {table} WHERE digest = ANY(%b)")
        stored = {digest for (digest,) in connection.execute(query, [list(by_digest)])}
        return {digest: value for digest, value in by_digest.items() if digest not in stored}

    def _copy_texts(
        self, connection: psycopg.Connection, texts: Sequence[tuple[bytes, str]]
    ) -> None:
        statement = self._tables.query("COPY {texts} FROM STDIN (FORMAT BINARY)")
        with connection.cursor().copy(statement) as copy:
            copy.set_types(["bytea", "vector"])
            for start in range(0, len(texts), EMBEDDING_CHUNK):
                digests, chunk = zip(*texts[start : start + EMBEDDING_CHUNK], strict=True)
                for row in zip(digests, self._encode(list(chunk)), strict=True):
                    copy.write_row(row)

    def _copy_steps(self, connection: psycopg.Connection, steps: dict[bytes, LoggedStep]) -> None:
        statement = self._tables.query("COPY {steps} FROM STDIN (FORMAT BINARY)")
        with connection.cursor().copy(statement) as copy:
            copy.set_types(["bytea", "bytea", "bytea", "json"])
            for digest, step in steps.items():
                text = digest_of(search_text(step.task, step.agent))
                copy.write_row((digest, text, digest_of(step.scenario), asdict(step)))

    @contextmanager
    def _connection(self) -> Iterator[psycopg.Connection]:
        with self._reporting(SpinError), self._pool.connection() as connection:
            yield connection

    @contextmanager
    def _reporting(self, kind: type[SpinError]) -> Iterator[None]:
        try:
            yield
        except psycopg.Error as error:
            cause = str(error).partition("\n")[0]
            raise kind(f"cannot use the Postgres memory at {self._server}: {cause}") from None


def _settings(url: str) -> dict[str, Any]:
    """Parse a URL. One that is misread would put parts of its password into error messages."""
    try:
        settings = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):
        settings = None
    if (
        settings is None
        or any("@" in str(settings.get(key)) for key in ("host", "dbname"))
        or not re.fullmatch(r"[\d,]*", str(settings.get("port", "")))
    ):
        raise InputError(
            "the memory's URL cannot be read: write postgresql://user:password@host:5432/database, "
            "with any @, / or % in the password percent-encoded"
        )
    return settings


def _configure(connection: psycopg.Connection) -> None:
    register_vector(connection)
    connection.execute("SELECT set_config('hnsw.ef_search', %s, false)", [str(SEARCH_BREADTH)])
