import pickle
import socket
import subprocess
import sys
import traceback
import uuid
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest

from spin_dspy.errors import InputError, SpinError
from spin_dspy.lm.embeddings import embed
from spin_dspy.memory import postgres
from spin_dspy.memory.postgres import PostgresMemory
from spin_dspy.memory.store import LoggedStep, open_memory

STEP = LoggedStep("Read the flow", "sensors", "42", "accomplished", "a")


def execute(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)


def refusal(url, cause):
    """Everything that a user could see of the error."""
    with pytest.raises(InputError, match=cause) as caught:
        open_memory(url)
    return "".join(traceback.format_exception(caught.value))


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))  # ours, and not listening
        yield held.getsockname()[1]


@pytest.fixture
def plain_user(server_url, database_url):
    """A role with no special rights, and the database's URL as that role."""
    role, parts = f"spin_test_{uuid.uuid4().hex}", urlsplit(database_url)
    execute(server_url, f"CREATE ROLE {role} LOGIN PASSWORD 'plain'")
    yield role, parts._replace(netloc=f"{role}:plain@{parts.hostname}:{parts.port}").geturl()
    execute(database_url, f"DROP OWNED BY {role}; DROP ROLE {role}")


def test_names_keep_memories_apart_and_stay_text(database_url):
    name = 'x"; DROP TABLE spin_memories; --'
    open_memory(database_url, name).add([STEP])
    assert len(open_memory(database_url, "other")) == 0
    assert open_memory(database_url, name).nearest("flow", "sensors") == [STEP]
    with pytest.raises(InputError, match="printable"):
        open_memory(database_url, "a\x00b")


def test_several_clients_may_be_the_first(database_url):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: open_memory(database_url).add([STEP]), range(4)))
    assert len(open_memory(database_url)) == 1


def test_an_interrupted_add_stores_nothing(database_url):
    def interrupted(texts):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        PostgresMemory(database_url, encode=interrupted).add([STEP])
    memory = PostgresMemory(database_url, encode=embed)
    assert len(memory) == 0
    memory.add([STEP])
    assert len(memory) == 1


def test_a_newer_schema_is_refused(database_url):
    open_memory(database_url)
    execute(database_url, "UPDATE spin_memory_schema SET version = 2")
    refusal(database_url, "version 2.*upgrade")


def test_it_outlives_dropped_connections_and_says_when_it_cannot(
    server_url, database_url, monkeypatch
):
    monkeypatch.setattr(postgres, "WAIT_SECONDS", 3)
    name, memory = database_url.rpartition("/")[2], open_memory(database_url)
    drop = f"SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = '{name}'"
    memory.add([STEP])
    execute(server_url, drop)
    assert len(memory) == 1
    execute(server_url, f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
    execute(server_url, drop)
    with pytest.raises(SpinError, match="cannot use the Postgres memory"):
        memory.nearest("flow", "sensors")
    memory.close()


def test_a_plain_user_is_told_to_enable_pgvector_and_can_then_read(database_url, plain_user):
    role, url = plain_user
    refusal(url, "CREATE EXTENSION vector")
    open_memory(database_url).add([STEP])
    execute(database_url, f"GRANT SELECT ON ALL TABLES IN SCHEMA public TO {role}")
    assert open_memory(url).nearest("flow", "sensors") == [STEP]


def test_pgvector_may_be_outside_the_search_path(database_url, plain_user):
    execute(database_url, 'CREATE SCHEMA "Add-ons"; CREATE EXTENSION vector SCHEMA "Add-ons"')
    open_memory(database_url).add([STEP])
    assert open_memory(database_url).nearest("flow", "sensors") == [STEP]
    execute(database_url, "SELECT FROM public.spin_memories")
    refusal(plain_user[1], 'schema "Add-ons".*USAGE')


def test_it_is_not_pickled_with_its_password(database_url):
    with pytest.raises(InputError, match="password"):
        pickle.dumps(open_memory(database_url))


def test_a_server_without_pgvector_is_named_as_the_cause(database_url):
    # An empty table earlier on the search path hides the server's list of extensions.
    execute(
        database_url, "CREATE TABLE pg_available_extensions (name text, installed_version text)"
    )
    refusal(f"{database_url}?options=-csearch_path%3Dpublic,pg_catalog", "lacks the pgvector")


def test_no_password_shows_in_a_repr_or_a_refusal(database_url):
    parts, wrong = urlsplit(database_url), "hunter2"
    if not parts.password:
        pytest.skip("the test server asks for no password")
    assert parts.password not in repr(open_memory(database_url))
    assert wrong not in refusal(database_url.replace(parts.password, wrong), "authentication")


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ("postgresql://me:hunter2", "127.0.0.1.*refused"),
        ("postgresql://me:x@hunter2", "percent-encoded"),
        ("postgresql://me:hunter2/x", "percent-encoded"),
        ("postgresql://me:hunter2%zz", "percent-encoded"),
        ("mysql://me:hunter2", "postgresql://"),
    ],
)
def test_a_server_that_is_down_or_a_bad_url_is_reported_without_the_password(
    start, cause, closed_port
):
    assert "hunter2" not in refusal(f"{start}@127.0.0.1:{closed_port}/db", cause)


def test_the_missing_extra_is_named(closed_port):
    code = (
        "import sys; sys.modules['psycopg'] = None\n"
        "from spin_dspy.memory.store import open_memory\n"
        f"open_memory(None); open_memory('postgresql://127.0.0.1:{closed_port}/db')"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError" in result.stderr
    assert ".[postgres]" in result.stderr


@pytest.mark.slow
def test_an_mlflow_store_in_postgres_names_its_missing_driver(closed_port, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"postgresql://me:hunter2@127.0.0.1:{closed_port}/db")
    code = (
        "import sys; sys.modules['psycopg'] = sys.modules['psycopg2'] = None\n"
        "from spin_dspy.cli.main import main; sys.exit(main(['compare']))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 2
    assert "needs the package psycopg" in result.stderr
    assert "hunter2" not in result.stderr
